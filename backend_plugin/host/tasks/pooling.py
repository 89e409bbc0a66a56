"""Embedding, classification and scoring: hands each request's hidden states to vLLM's pooler."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.models.interfaces_base import VllmModelForPooling
from vllm.pooling_params import PoolingParams
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from backend_plugin.compat.probes import call_with_accepted
from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError, ServerFault
from backend_plugin.core.log import logger
from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.host.parallel.pipeline import Stage
from backend_plugin.host.step.outputs import DraftedOutput, index_field
from backend_plugin.host.step.participant import Participant
from backend_plugin.host.step.requests import prompt_token_ids
from backend_plugin.host.tasks.task import ComputedStep
from backend_plugin.runner.buckets import ladder
from backend_plugin.runner.padded_layers import PaddedLayers
from backend_plugin.runner.recurrent import remember_states
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.step import ForwardPass

# vLLM's one other task, "plugin", is for models that take no tokens.
_TASKS = {"classify", "embed", "embed&token_classify", "token_classify", "token_embed"}
_POOLER_GROWTH = 4  # between its padded sizes. Its layers are cheap beside the model's.
_NOT_FINITE = "The model's output is NaN or infinite. If it runs in float16, try --dtype bfloat16."


@dataclass(eq=False, kw_only=True)
class PoolingRequest(Request):
    params: PoolingParams
    # What a token-level pooler keeps of the earlier chunks of the prompt.
    state: PoolingStates = field(default_factory=PoolingStates)


class Pooling(Participant):
    """A `Task`. It is also a participant, to hear of the requests that have ended."""

    waits_for_grammar: ClassVar[bool] = False
    needs_cache: ClassVar[bool] = False

    def __init__(
        self, config: VllmConfig, stage: Stage, model: VllmModelForPooling, device: Device
    ) -> None:
        self._config, self._stage, self._pooler = config, stage, model.pooler
        self._device, self._shards = device.torch_device, get_tp_group()
        self._run_pooler = device.wrap_model(self._pooler)
        if device.capabilities.static_shapes:
            sizes = ladder(config.model_config.max_model_len, _POOLER_GROWTH)
            self._run_pooler = PaddedLayers(self._pooler, sizes, self._device)
            self._device = torch.device("cpu")
        self._has_weights = any(True for _ in self._pooler.parameters())
        self.names = tuple(sorted(_TASKS.intersection(self._pooler.get_supported_tasks())))
        if not self.names:
            raise PluginError(f"{config.model_config.architecture} has no pooling task for text.")
        # It scores documents against a query's token embeddings, for models such as ColBERT.
        self.late_interaction: LateInteractionRunner = call_with_accepted(
            LateInteractionRunner, enable_flash=False
        )

    def start(self, cache: KVCache) -> None:
        pass

    def admit(self, new: NewRequestData) -> Request:
        return self._request(
            new.req_id,
            prompt_token_ids(new),
            new.pooling_params,
            [list(group) for group in new.block_ids],
            new.num_computed_tokens,
        )

    def begin_step(self, step: SchedulerOutput) -> None:
        self.late_interaction.on_requests_finished(step.finished_req_ids)
        for new in step.scheduled_new_reqs:
            self.late_interaction.register_request(new.req_id, new.pooling_params)

    def finish(self, step: ComputedStep, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        forward = step.forward
        remember_states(forward.batch, forward.plan)
        if not (self._stage.is_last and self._shards.is_first_rank):
            return EMPTY_MODEL_RUNNER_OUTPUT
        ids, failures = [work.request.id for work in forward.batch], dict[str, str]()
        pooled = zip(forward.batch, self._pool_all(forward, failures), strict=True)
        outputs = [output if work.samples else None for work, output in pooled]
        return DraftedOutput(
            req_ids=ids,
            pooler_output=outputs,
            failures=failures | dict(step.failures),
            **index_field(ids),
        )

    def finish_trial(self, forward: ForwardPass) -> None:
        if not self._stage.is_last:
            return
        if self._config.load_config.load_format != "dummy" and not _is_finite(forward.hidden):
            raise PluginError(_NOT_FINITE)
        for task in self.names:
            params = PoolingParams(task=task)
            params.verify(self._config.model_config)
            request = self._request("warm-up", forward.plan.token_ids.tolist(), params, [], 0)
            self._pool([Work(request, request.prompt_len)], forward.hidden.to(self._device))

    def _request(
        self,
        id_: str,
        tokens: list[int],
        params: PoolingParams,
        block_ids: list[list[int]],
        computed: int,
    ) -> PoolingRequest:
        self._pooler.get_pooling_updates(params.task).apply(params)
        return PoolingRequest(
            id_, tokens, len(tokens), SamplingSettings(), block_ids, computed, params=params
        )

    def _pool_all(self, forward: ForwardPass, failures: dict[str, str]) -> Sequence[Tensor | None]:
        """Each request's output so far, in CPU memory.

        Requests are pooled one by one, so that none can fail another or change its bits. Plain
        embeddings cannot, and are so cheap that a call for each would cost a tenth of the step.
        """
        batch, hidden = forward.batch, forward.hidden
        if not self._has_weights and all(_params(work).task == "embed" for work in batch):
            with suppress(Exception):  # the loop below finds the request that is at fault
                pooled = self._pool(batch, hidden)
                if isinstance(pooled, Tensor) and _is_finite(pooled := pooled.cpu()):
                    return pooled.unbind()
        outputs: list[Tensor | None] = []
        parts = hidden.to(self._device).split([work.count for work in batch])
        for work, own in zip(batch, parts, strict=True):
            try:
                output = self._pool_alone(work, own)
            except Exception as error:
                logger.debug("The pooler failed.", exc_info=True)
                failures[work.request.id] = f"The pooler raised {repr(error)[:400]}."
                output = None
            if output is not None and not _is_finite(output):
                failures[work.request.id] = ServerFault(_NOT_FINITE)
            outputs.append(output)
        return outputs

    def _pool_alone(self, work: Work, hidden: Tensor) -> Tensor | None:
        (output,) = self.late_interaction.postprocess_pooler_output(
            self._pool([work], hidden), [_params(work)], [work.request.id], [work.samples]
        )
        # A copy, or a view would keep the whole step's hidden states alive.
        return output.to("cpu", copy=True) if work.samples else None

    def _pool(self, batch: Sequence[Work], hidden: Tensor) -> Tensor | list[Tensor | None]:
        requests = [_request_of(work) for work in batch]
        for request in requests:
            if request.computed == 0:  # it may be starting again, after a preemption
                request.state.clean()
        token_ids = None
        if any(request.params.requires_token_ids for request in requests):
            rows = [torch.tensor(request.token_ids) for request in requests]
            token_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        metadata = PoolingMetadata(
            prompt_lens=torch.from_numpy(np.array([one.prompt_len for one in requests])),
            prompt_token_ids=None if token_ids is None else token_ids.to(hidden.device),
            prompt_token_ids_cpu=token_ids,
            pooling_params=[request.params for request in requests],
            pooling_states=[request.state for request in requests],
        )
        metadata.build_pooling_cursor(
            np.array([work.count for work in batch]),
            torch.from_numpy(np.array([work.end for work in batch])),
            hidden.device,
        )
        return self._run_pooler(hidden_states=hidden, pooling_metadata=metadata)


def _request_of(work: Work) -> PoolingRequest:
    assert isinstance(work.request, PoolingRequest)
    return work.request


def _params(work: Work) -> PoolingParams:
    return _request_of(work).params


def _is_finite(x: Tensor) -> bool:
    if x.is_cpu and x.dtype == torch.float32:  # torch would take five ops for it
        return bool(np.isfinite(x.numpy()).all())
    return bool(x.isfinite().all())

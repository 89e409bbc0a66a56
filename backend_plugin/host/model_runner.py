"""Runs the scheduler's steps on a model. It assumes nothing about where tensors live."""

import copy
import time
from collections.abc import Sequence

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, get_world_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.plan import Phase, StepPlan
from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.host.cache.layers import cache_layers
from backend_plugin.host.connector.worker import WorkerTransfer
from backend_plugin.host.media.encoder_trial import warm_up_encoder
from backend_plugin.host.media.participant import Media
from backend_plugin.host.model.calls import ModelCalls
from backend_plugin.host.model.drafters import load_drafter
from backend_plugin.host.model.loading import load_model, prepare_model
from backend_plugin.host.parallel.pipeline import Stage
from backend_plugin.host.step.outputs import runner_output
from backend_plugin.host.step.requests import RequestTable, grammar_masks
from backend_plugin.host.tasks.logit_checks import LogitChecks
from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.recurrent import remember_states
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampler import Sampler
from backend_plugin.runner.sampling.logprobs import ScoreMode
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.speculation.network import NetworkProposer
from backend_plugin.runner.speculation.ngram import NgramProposer
from backend_plugin.runner.speculation.proposer import Proposer
from backend_plugin.runner.speculation.speculator import Speculator
from backend_plugin.runner.step import ForwardPass, finish_step
from backend_plugin.settings import Options


class PluginModelRunner:
    """A step is `execute` and then `sample`; vLLM computes grammar masks in between."""

    cache: KVCache

    def __init__(self, config: VllmConfig, device: Device) -> None:
        self.config, self.device = config, device
        model_config = config.model_config
        self.stage, self._shards = Stage(), get_tp_group()
        self.model = load_model(config, model_config, device, get_world_group())
        self._layer_names = set(cache_layers(config))
        if not self._layer_names:
            raise UnsupportedError(
                "a pipeline stage without an attention or recurrent layer",
                "Use fewer stages, or move layers to it with VLLM_PP_LAYER_PARTITION.",
            )
        self.drafter = load_drafter(config, self.model, device, self.stage)
        prepare_model(self.model, model_config, device)
        if self.drafter:
            prepare_model(self.drafter.model, self.drafter.model_config, device)
        self.calls = ModelCalls(self.model, config, device)

        self.requests = RequestTable(model_config.get_vocab_size(), model_config.seed)
        self.media = None
        if model_config.is_multimodal_model or model_config.uses_mrope:
            embeds = model_config.is_multimodal_model and self.stage.is_first
            self.media = Media(self.model, device.torch_device, model_config.uses_mrope, embeds)
        when, _, kind = model_config.logprobs_mode.partition("_")
        # By version, not by probe: if the field were renamed, masked tokens would be sampled.
        masked = model_config.masked_token_ids if is_open(VLLM.at_least("0.35")) else None
        self._sampler = Sampler(
            ScoreMode(processed=when == "processed", normalised=kind == "logprobs"),
            masked_token_ids=masked or (),
        )
        self._checks = LogitChecks(config)
        self.speculator: Speculator | None = None
        self.transfer: WorkerTransfer | None = None
        self._awaiting_sample: tuple[SchedulerOutput, ForwardPass, float] | None = None
        self._drafts: dict[str, list[int]] = {}

    def create_cache(self, plan: KVCacheConfig) -> None:
        config = self.config
        self.cache = KVCache(config, plan, self.device)
        self._groups = self.cache.groups_of(self._layer_names)
        if config.kv_transfer_config:
            models = [self.model, *([self.drafter.model] if self.drafter else [])]
            self.transfer = WorkerTransfer(config, plan, models, self.device)
        if (speculation := config.speculative_config) and self.stage.is_last:
            proposer: Proposer
            if self.drafter:
                self.drafter.cache = self.cache
                proposer = NetworkProposer(
                    self.drafter,
                    self.cache.groups_of(self.drafter.layer_names),
                    config.scheduler_config.max_num_batched_tokens,
                )
            else:
                proposer = NgramProposer(
                    speculation.prompt_lookup_min, speculation.prompt_lookup_max
                )
            adaptive = Options.parse(config.additional_config).adaptive_drafting
            self.speculator = Speculator(
                proposer, config.model_config.max_model_len, adaptive, self._agree
            )

    def warm_up(self) -> None:
        """So that a broken model fails start-up, and not its first request."""
        if self.media and self.media.embeds:
            warm_up_encoder(self.config, self.model, self.device.torch_device)
        self.run_trial_token()

    @torch.inference_mode()
    def run_trial_token(self) -> None:
        """One token, in the block that no request owns. Every rank must call this."""
        request = Request("warm-up", [0], 1, SamplingSettings(), [[0]] * self.cache.group_count)
        forward = self._forward([Work(request, 1)])
        if self.stage.is_last:
            result = finish_step(forward, self.compute_logits, self._sampler, {}, self._agree)
            self._checks.require_sound(result)
            if self.speculator:
                self.speculator.proposer.propose(forward, result, [1])

    @torch.inference_mode()
    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        start = time.perf_counter()
        batch = self.requests.update(step)
        if self.transfer:
            self.transfer.release_blocks(step)
        self.prepare_blocks(step)
        if self.transfer:
            self.transfer.start_loads(step)
        if self.media:
            self.media.update(step)
        if not batch:
            return self._end_step(EMPTY_MODEL_RUNNER_OUTPUT)
        self._awaiting_sample = step, self._forward(batch), start
        return None

    @torch.inference_mode()
    def sample(self, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        if self._awaiting_sample is None:
            raise RuntimeError("sample() needs a successful execute() before it")
        (step, forward, start), self._awaiting_sample = self._awaiting_sample, None
        if not self.stage.is_last:
            # The scheduler's next count of computed tokens tells which of them was accepted.
            remember_states(forward.batch, forward.plan)
            return self._end_step(EMPTY_MODEL_RUNNER_OUTPUT)
        masks = grammar_masks(grammar, step) if grammar else {}
        result = finish_step(
            forward,
            self.compute_logits,
            self._sampler,
            masks,
            self._agree,
            count_nans=self._checks.counts_nans,
        )
        failures = self._checks.failures_in(result) | (self.media.failures if self.media else {})
        if self.speculator:
            self._drafts = self.speculator.draft(
                forward, result, step.num_spec_tokens_to_schedule, time.perf_counter() - start
            )
        if not self._shards.is_first_rank:  # vLLM reads the tokens from that one
            return self._end_step(EMPTY_MODEL_RUNNER_OUTPUT)
        drafts = None if self.stage.is_first else self._drafts
        return self._end_step(runner_output(forward.batch, result, drafts, failures))

    def take_drafts(self) -> DraftTokenIds | None:
        drafts, self._drafts = self._drafts, {}
        return DraftTokenIds(list(drafts), list(drafts.values())) if drafts else None

    def prepare_blocks(self, step: SchedulerOutput) -> None:
        """A device may override this to keep the shapes of the copies fixed."""
        self.cache.prepare_blocks(step)

    def run_model(self, batch: Sequence[Work], plan: StepPlan) -> tuple[Tensor, Tensor]:
        """Each token's final hidden state, and its features for a draft head.

        A device may override this to pad the step, or to replay a graph. It must go through
        `self.stage`, and pad alike on every rank.
        """
        token_ids = torch.from_numpy(plan.token_ids).to(self.device.torch_device)
        positions, embeddings = torch.from_numpy(plan.positions), None
        if self.media:
            positions = self.media.positions(batch, plan)
            if self.media.embeds:
                embeddings = self.media.embed(batch, plan, token_ids)
            self.media.collect_failures(batch)
        received = self.stage.receive()
        inputs = {
            "input_ids": token_ids,
            "positions": positions.to(self.device.torch_device),
            "intermediate_tensors": received,
            "inputs_embeds": embeddings,
        }
        # With prompt tokens, layers report to the KV connector and models keep state for images.
        generates = Phase.PREFILL not in plan.phases and Phase.CHUNK not in plan.phases
        out = self.calls.run(self.cache, plan, inputs, replayable=generates)
        if self.media:
            self.media.pass_on_failures(batch)
        return self.stage.finish(received, out)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.model.compute_logits(hidden).float()

    def _forward(self, batch: list[Work]) -> ForwardPass:
        plan = plan_step(batch, self._groups)
        return ForwardPass(batch, plan, *self.run_model(batch, plan))

    def _agree(self, choices: list[int]) -> list[int]:
        return self._shards.broadcast_object(choices)

    def _end_step(self, output: ModelRunnerOutput) -> ModelRunnerOutput:
        """Every step ends here, once, on every rank."""
        if self.transfer and (report := self.transfer.end_step()):
            output = copy.copy(output)  # the empty one is shared
            output.kv_connector_output = report
        return output

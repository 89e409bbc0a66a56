"""Runs the scheduler's steps on a model, on any device.

The model runner owns the model and its cache. What is done with the model's output is up to its
`Task`, and whatever else acts in a step is a `Participant`.
"""

import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    DraftTokenIds,
    ModelRunnerOutput,
)

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.core.plan import Phase, StepPlan
from backend_plugin.host.attention import DECODER
from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.host.cache.layers import attention_kind, cache_layers
from backend_plugin.host.connector.participant import KVTransfer
from backend_plugin.host.lora.participant import Adapters
from backend_plugin.host.media.audio_encoder import AudioEncoder
from backend_plugin.host.media.participant import Media
from backend_plugin.host.media.prompt_embeddings import PromptEmbeddings
from backend_plugin.host.media.whole_images import WholeImages, sees_whole_images
from backend_plugin.host.model.calls import ModelCalls
from backend_plugin.host.model.drafters import load_drafter
from backend_plugin.host.model.loading import load_model, prepare_model
from backend_plugin.host.parallel.pipeline import Stage
from backend_plugin.host.step.participant import Participant, PassInputs
from backend_plugin.host.step.requests import RequestTable
from backend_plugin.host.tasks.async_steps import AwaitedTokens
from backend_plugin.host.tasks.generation import Generation
from backend_plugin.host.tasks.pooling import Pooling
from backend_plugin.host.tasks.task import ComputedStep, StepOutput, Task
from backend_plugin.host.tasks.token_types import TokenTypes, takes_token_types
from backend_plugin.host.tasks.transcription import generation_class
from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.padding import SPARE_BLOCK
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.speculation.speculator import Speculator
from backend_plugin.runner.step import ForwardPass, rows_for_logits


class PluginModelRunner:
    cache: KVCache

    def __init__(self, config: VllmConfig, device: Device) -> None:
        self.config, self.device, self.stage = config, device, Stage()
        model_config = config.model_config
        self.model = load_model(config, model_config, device, get_world_group())
        # The layers that cache a pass's own tokens, before a drafter adds its layers.
        layers = cache_layers(config).items()
        self._layer_names = {name for name, layer in layers if attention_kind(layer) == DECODER}
        self.drafter = load_drafter(config, self.model, device, self.stage)
        prepare_model(self.model, model_config, device)
        if self.drafter:
            prepare_model(self.drafter.model, self.drafter.model_config, device)
        self.models: list[nn.Module] = [self.model, *([self.drafter.model] if self.drafter else [])]
        self.calls = ModelCalls(self.model, config, device)

        self.task = self.create_task()
        if self.task.needs_cache and not self._layer_names:
            raise UnsupportedError(
                "a pipeline stage without an attention or recurrent layer",
                "Use fewer stages, or move layers to it with VLLM_PP_LAYER_PARTITION.",
            )
        self.requests = RequestTable(self.task.admit)
        self.media: Media | None = None
        self.adapters: Adapters | None = None
        self.transfer: KVTransfer | None = None
        self.participants: list[Participant] = []
        self._add_participants()
        self._failures: dict[str, str] = {}
        self._unfinished: ComputedStep | None = None
        self._participants_saw_pass = False

    def _add_participants(self) -> None:
        config, model_config, device = self.config, self.config.model_config, self.device
        if isinstance(self.task, Generation) and self.task.in_flight:
            self.participants.append(AwaitedTokens(self.task.in_flight))
        if isinstance(self.task, Participant):
            self.participants.append(self.task)
        if model_config.attn_type == "encoder_only" and takes_token_types(self.model):
            self.participants.append(TokenTypes(device.torch_device))
        if model_config.is_encoder_decoder:
            self.participants.append(AudioEncoder(config, self.model, device.torch_device))
        elif model_config.is_multimodal_model or model_config.uses_mrope:
            self.media = Media(config, self.model, device.torch_device)
            self.participants.append(self.media)
        if sees_whole_images(model_config):
            self.participants.append(WholeImages(model_config, self.model, device.torch_device))
        if model_config.enable_prompt_embeds:
            self.participants.append(PromptEmbeddings(config, self.model, device.torch_device))
        if config.lora_config:
            self.adapters = Adapters(config, self.model, device)
            self.participants.append(self.adapters)

    def create_task(self) -> Task:
        if self.config.model_config.runner_type == "pooling":
            return Pooling(self.config, self.stage, self.model, self.device)
        # The lambda looks the method up at each call, so that it can be replaced on an instance.
        return generation_class(self.model)(
            self.config, self.stage, lambda x: self.compute_logits(x), self.drafter
        )

    def create_cache(self, plan: KVCacheConfig) -> None:
        """Allocates the KV cache that vLLM's config describes, and starts whatever needs it."""
        self.cache = KVCache(self.config, plan, self.device)
        self._groups = self.cache.groups_of(self._layer_names)
        if self.config.kv_transfer_config:
            self.transfer = KVTransfer(self.config, plan, self.models)
            # It comes last, so that it hears of the requests that other participants have failed.
            self.participants.append(self.transfer)
        self.task.start(self.cache)

    def warm_up(self) -> None:
        """Makes a broken model fail at start-up, and not at its first request."""
        for participant in self.participants:
            participant.warm_up()
        self.run_trial_token()

    @torch.inference_mode()
    def run_trial_token(self) -> None:
        """Runs one token that belongs to no request. Every rank must call this."""
        self.task.finish_trial(self._forward(self._trial_batch()))

    @torch.inference_mode()
    def execute(self, step: SchedulerOutput) -> StepOutput | None:
        """Runs a step. Returns None if vLLM is to call `sample` for the result."""
        started, self._failures = time.perf_counter(), {}
        batch = self.requests.update(step)
        for participant in self.participants:
            participant.begin_step(step)
        self.prepare_blocks(step)
        for participant in self.participants:
            participant.blocks_ready(step)
        if not batch:
            return self._end_step(step, EMPTY_MODEL_RUNNER_OUTPUT)
        self._unfinished = ComputedStep(step, self._forward(batch), self._failures, started)
        return None if self.task.waits_for_grammar else self.sample(None)

    @torch.inference_mode()
    def sample(self, grammar: GrammarOutput | None) -> StepOutput:
        """Has the task finish the step that `execute` began."""
        if self._unfinished is None:
            raise RuntimeError("sample() needs a successful execute() before it")
        computed, self._unfinished = self._unfinished, None
        output = self.task.finish(computed, grammar)
        if isinstance(output, AsyncModelRunnerOutput):
            # Only a KV connector adds to an output, and it turns async scheduling off.
            self._end_step(computed.scheduled, EMPTY_MODEL_RUNNER_OUTPUT)
            return output
        return self._end_step(computed.scheduled, output)

    def prepare_blocks(self, step: SchedulerOutput) -> None:
        """Zeroes and copies blocks. A device may override this to keep the copies' shapes fixed."""
        self.cache.prepare_blocks(step)

    def run_model(self, batch: Sequence[Work], plan: StepPlan) -> tuple[Tensor, Tensor]:
        """Returns each token's final hidden state, and its features for a draft head.

        A device may override this to pad the pass, alike on every rank. The override should call
        this method for each pass. One that calls the model itself must go through `self.stage` and
        `self.media`, and is refused beside a participant that has side inputs.
        """
        inputs = self._before_pass(batch, plan)
        received = inputs.arguments["intermediate_tensors"] = self.stage.receive()
        out = self.calls.run(
            self.cache,
            plan,
            inputs.arguments,
            inputs.side_inputs,
            inputs.encoder_keys,
            replayable=self._is_replayable(batch, plan),
            rows_read=self._rows_read(batch, plan),
        )
        self._after_pass(inputs)
        return self.stage.finish(received, out)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.model.compute_logits(hidden).float()

    @property
    def speculator(self) -> Speculator | None:
        return self.task.speculator if isinstance(self.task, Generation) else None

    @speculator.setter
    def speculator(self, speculator: Speculator | None) -> None:
        if not isinstance(self.task, Generation):
            raise TypeError("Only generation uses speculative decoding.")
        self.task.speculator = speculator

    def take_drafts(self) -> DraftTokenIds | None:
        return self.task.take_drafts() if isinstance(self.task, Generation) else None

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        """vLLM's worker calls this when a request for scores is abandoned."""
        if isinstance(self.task, Pooling):
            self.task.late_interaction.release_queries(query_keys)

    def _is_replayable(self, batch: Sequence[Work], plan: StepPlan) -> bool:
        if Phase.PREFILL not in plan.phases and Phase.CHUNK not in plan.phases:
            return True
        # Layers report a prompt's cache to the KV connector as they go, and models keep state of
        # their own for a prompt's images or audio.
        has_images = self.media is not None and self.media.has_media(batch)
        return not (self.transfer or has_images or self.config.model_config.is_encoder_decoder)

    def _rows_read(self, batch: Sequence[Work], plan: StepPlan) -> list[int] | None:
        """None if a drafter, another task or an override may read any of the hidden states."""
        is_ours = getattr(self.run_model, "__func__", None) is PluginModelRunner.run_model
        only_samples = is_ours and type(self.task) is Generation and self.drafter is None
        return rows_for_logits(batch, plan) if only_samples else None

    def _forward(self, batch: list[Work]) -> ForwardPass:
        plan = plan_step(batch, self._groups)
        self._participants_saw_pass = False
        forward = ForwardPass(batch, plan, *self.run_model(batch, plan))
        if not self._participants_saw_pass:
            # An override has called the model itself. Participants must still report failures.
            inputs = self._before_pass(batch, plan)
            if inputs.side_inputs:
                raise PluginError(
                    f"{type(self).__name__}.run_model does not call super().run_model, so the "
                    f"model did not get its input {min(inputs.side_inputs)}."
                )
            self._after_pass(inputs)
        return forward

    def _before_pass(self, batch: Sequence[Work], plan: StepPlan) -> PassInputs:
        arguments = {
            "input_ids": self.device.ops.upload(plan.token_ids),
            "positions": self.device.ops.upload(plan.positions),
            "inputs_embeds": None,
        }
        inputs = PassInputs(batch, plan, self._failures, arguments)
        for participant in self.participants:
            participant.before_pass(inputs)
        return inputs

    def _after_pass(self, inputs: PassInputs) -> None:
        for participant in self.participants:
            participant.after_pass(inputs)
        self._participants_saw_pass = True

    def _trial_batch(self) -> list[Work]:
        blocks = [[SPARE_BLOCK]] * self.cache.group_count
        # Special tokens lie at the ends of a vocabulary. The padding token's embedding is often
        # all zeros, and Gemma 3n divides by its length.
        token = self.config.model_config.get_vocab_size() // 2
        return [Work(Request("warm-up", [token], 1, SamplingSettings(), blocks), 1)]

    def _end_step(self, step: SchedulerOutput, output: ModelRunnerOutput) -> ModelRunnerOutput:
        """Every step ends here, once, on every rank."""
        for participant in self.participants:
            output = participant.end_step(step, output)
        return output

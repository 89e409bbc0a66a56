"""Runs the scheduler's steps on a model. It assumes nothing about where tensors live."""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from backend_plugin.core.device import Device
from backend_plugin.core.plan import StepPlan
from backend_plugin.host.kv_cache import KVCache
from backend_plugin.host.loading import load_model
from backend_plugin.host.outputs import runner_output
from backend_plugin.host.requests import RequestTable
from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.logprobs import ScoreMode
from backend_plugin.runner.sampling.sampler import Sampler
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.step import ForwardPass, finish_step


class PluginModelRunner:
    """A step is `execute` and then `sample`; vLLM computes grammar masks in between."""

    cache: KVCache

    def __init__(self, config: VllmConfig, device: Device) -> None:
        self.config = config
        self.device = device
        self.model = load_model(config, device)
        model_config = config.model_config
        self.requests = RequestTable(model_config.get_vocab_size(), model_config.seed)
        stage, _, kind = model_config.logprobs_mode.partition("_")
        self._sampler = Sampler(
            ScoreMode(processed=stage == "processed", normalised=kind == "logprobs"),
            masked_token_ids=getattr(model_config, "masked_token_ids", None) or (),
        )
        self._awaiting_sample: ForwardPass | None = None

    def create_cache(self, plan: KVCacheConfig) -> None:
        self.cache = KVCache(self.config, plan, self.device)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """One token, in the block that no request owns, so that a broken model fails start-up."""
        blocks = [[0] for _ in self.cache.block_sizes]
        request = Request("warm-up", [0], 1, SamplingSettings(), blocks)
        finish_step(self._forward([Work(request, 1)]), self.compute_logits, self._sampler, {})

    @torch.inference_mode()
    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        batch = self.requests.update(step)
        self.cache.prepare_blocks(step)
        if not batch:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._awaiting_sample = self._forward(batch)
        return None

    @torch.inference_mode()
    def sample(self, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        forward, self._awaiting_sample = self._awaiting_sample, None
        if forward is None:
            raise RuntimeError("sample() needs a successful execute() before it")
        masks = {}
        if grammar is not None:
            ids = grammar.structured_output_request_ids
            masks = dict(zip(ids, grammar.grammar_bitmask, strict=True))
        result = finish_step(forward, self.compute_logits, self._sampler, masks)
        return runner_output(forward.batch, result)

    def run_model(self, plan: StepPlan) -> Tensor:
        """The final hidden state of each token. A device may pad the step, or replay a graph."""
        token_ids = torch.from_numpy(plan.token_ids).to(self.device.torch_device)
        positions = torch.from_numpy(plan.positions).to(self.device.torch_device)
        layer_plans = self.cache.plan_layers(plan)
        with set_forward_context(layer_plans, self.config, num_tokens=len(token_ids)):
            return self.model(
                input_ids=token_ids,
                positions=positions,
                intermediate_tensors=None,
                inputs_embeds=None,
            )

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.model.compute_logits(hidden).float()

    def _forward(self, batch: list[Work]) -> ForwardPass:
        plan = plan_step(batch, self.cache.block_sizes)
        return ForwardPass(batch, plan, self.run_model(plan))

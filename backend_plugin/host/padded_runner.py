"""The model runner for a device that compiles a graph for each input shape.

It pads every forward pass to one of a fixed set of shapes, called buckets, and compiles them all at
start-up. A step's hidden states are copied to the CPU after its passes, unless they are only to be
sampled from and the device is asynchronous.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from backend_plugin.core.device import Device
from backend_plugin.core.log import logger
from backend_plugin.core.plan import StepPlan
from backend_plugin.host.cache.layers import attending_layers, cache_layers
from backend_plugin.host.cache.trial import TrialCache
from backend_plugin.host.model.decoder_layers import DecoderLayers
from backend_plugin.host.model_runner import PluginModelRunner
from backend_plugin.host.tasks.generation import Generation
from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.buckets import DEFAULT_GROWTH, Buckets, Shape, ladder
from backend_plugin.runner.head import SampledPart
from backend_plugin.runner.in_flight import TokensInFlight
from backend_plugin.runner.padded_head import PaddedHead, PaddedLogits
from backend_plugin.runner.padding import (
    SPARE_BLOCK,
    LastStates,
    PaddedStep,
    Passes,
    map_rows,
    pad,
    pad_step,
    to_cpu,
)
from backend_plugin.runner.request import Work
from backend_plugin.runner.sampling.logit_parts import LOGIT_ROWS_AT_ONCE
from backend_plugin.runner.speculation.network import NetworkProposer
from backend_plugin.runner.speculation.padded import PaddedNetwork
from backend_plugin.runner.step import ForwardPass, SampledStep, StepResult
from backend_plugin.settings import Options

_BLOCK_COPIES_AT_ONCE = 8


class PaddedModelRunner(PluginModelRunner):
    """New blocks are not zeroed, so the device's ops must ignore whatever a block held before."""

    def __init__(self, config: VllmConfig, device: Device) -> None:
        super().__init__(config, device)
        self.layers = DecoderLayers(self.models, attending_layers(config))
        self._growth = Options.parse(config.additional_config).bucket_growth or DEFAULT_GROWTH
        self._logits: PaddedLogits | None = None
        self._last_states: LastStates | None = None

    def create_cache(self, plan: KVCacheConfig) -> None:
        super().create_cache(plan)
        self._choose_buckets()
        if isinstance(self.task, Generation) and self.device.capabilities.asynchronous:
            sizes = ladder(LOGIT_ROWS_AT_ONCE, self._growth)
            self._logits = PaddedLogits(
                self.model.compute_logits,
                sizes,
                self.device.ops,
                self.device.torch_device,
            )
            self.task.head = PaddedHead(self.task.head, self._logits)
        if self.speculator and self._network:
            self.speculator.proposer = NetworkProposer(self._network, self._draft_groups)

    @torch.inference_mode()
    def run_largest_passes(self) -> None:
        """Runs the largest buckets before the cache exists, so that their memory is measured."""
        self.cache = TrialCache(self.config, self.device, lengths=())
        self._groups = self.cache.groups_of(self._layer_names)
        if self.drafter:
            self.drafter.cache = self.cache
        self._choose_buckets()
        self._rehearse("Memory profile", Buckets.largest)

    @torch.inference_mode()
    def warm_up(self) -> None:
        if self._logits and self.stage.is_last and not self.speculator:
            self._last_states = LastStates(
                self.config.scheduler_config.max_num_seqs, self.device.ops
            )
        self._rehearse("Warm-up", Buckets.shapes)
        # Only the last stage of a pipeline has hidden states.
        if isinstance(self.task, Generation) and self._examples[0].numel():
            for rows in self._logit_rows:
                self.compute_logits(self._examples[0].expand(rows, -1))
            if self._logits:
                self._warm_up_sampling(self._logits, self.task.in_flight)
        if self._network:
            self._warm_up_drafter_ends(self._network)
        self._copy_blocks(np.array([[SPARE_BLOCK, SPARE_BLOCK]]))
        super().warm_up()

    def prepare_blocks(self, step: SchedulerOutput) -> None:
        if copies := step.kv_cache_block_copies:
            self._copy_blocks(np.array([(one.src_block_id, one.dst_block_id) for one in copies]))

    def run_model(self, batch: Sequence[Work], plan: StepPlan) -> tuple[Tensor, Tensor]:
        """On an asynchronous device, the result may be the `only_last` form of `ForwardPass`."""
        run_pass, last = partial(self._run_pass, batch), self._last_states
        scores = (work.request.prompt_logprobs or work.request.candidate_scores for work in batch)
        if last is None or any(scores):
            return self.passes.run(plan, run_pass)
        for one, (hidden, _) in self.passes.queue(plan, run_pass):
            last.add(one, hidden)
        return last.states, last.states

    def compute_logits(self, hidden: Tensor) -> Tensor:
        compute = self.model.compute_logits
        return map_rows(compute, hidden, self._logit_rows, self.device.torch_device).float()

    def _forward(self, batch: list[Work]) -> ForwardPass:
        forward, last = super()._forward(batch), self._last_states
        return replace(forward, only_last=last is not None and forward.hidden is last.states)

    def _run_pass(self, batch: Sequence[Work], one: PaddedStep) -> tuple[Tensor, Tensor]:
        self.layers.in_last_pass = one.last
        try:
            return super().run_model(batch[one.requests], one)
        finally:
            self.layers.in_last_pass = False

    def _copy_blocks(self, pairs: np.ndarray) -> None:
        for start in range(0, len(pairs), _BLOCK_COPIES_AT_ONCE):
            some = pairs[start : start + _BLOCK_COPIES_AT_ONCE]
            sources, targets = (
                torch.from_numpy(pad(blocks, _BLOCK_COPIES_AT_ONCE, SPARE_BLOCK)).to(
                    self.device.torch_device
                )
                for blocks in some.T
            )
            for tensor in self.cache.tensors:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _choose_buckets(self) -> None:
        speculation, scheduler = self.config.speculative_config, self.config.scheduler_config
        max_length, tokens = (
            self.config.model_config.max_model_len,
            scheduler.max_num_batched_tokens,
        )
        width = 1 + (speculation.num_speculative_tokens if speculation else 0)

        buckets = partial(
            Buckets,
            requests=scheduler.max_num_seqs,
            max_length=max_length,
            block_size=self._smallest_block(),
            growth=self._growth,
        )
        # The size of the encoders' outputs is part of a pass's shape, so a pass gets only one.
        prompts_alone = self.config.model_config.is_encoder_decoder
        own = buckets(tokens=tokens, width=width, prompts_alone=prompts_alone)
        self.passes = Passes("model", own)
        self._logit_rows = ladder(max(own.short_tokens[-1], LOGIT_ROWS_AT_ONCE), self._growth)
        self._network = None
        if drafter := self.drafter:
            self._draft_groups = self.cache.groups_of(drafter.layer_names)
            size = min(group.block_size for group in self._draft_groups.values())
            # A drafter's pass can be wider than the target's: a draft model also runs the newest
            # token, and a head runs one earlier token again for each module after its first.
            extra = drafter.modules - drafter.is_head
            # While a request is not drafting, its backlog can grow to a whole block.
            longest = max(tokens, size + width) + extra
            passes = Passes("drafter", buckets(tokens=longest, width=width + extra))
            self._network = PaddedNetwork(drafter, passes, self.device.torch_device)

    def _smallest_block(self) -> int:
        """The smallest attention block on any pipeline stage, since all must pad a step alike."""
        groups = self.cache.groups_of(cache_layers(self.config)).values()
        sizes = [group.block_size for group in groups if not group.recurrent]
        stages = get_pp_group()
        own = min(sizes, default=self.config.model_config.max_model_len)
        return min(stages.broadcast_object(own, source) for source in range(stages.world_size))

    def _rehearse(self, purpose: str, choose: Callable[[Buckets], list[Shape]]) -> None:
        """Runs each chosen shape, on one token in the block that no request owns and padding."""
        batch = self._trial_batch()
        step = plan_step(batch, self._groups)
        for shape in _announce(purpose, self.passes, choose):
            outputs = self._run_pass(batch, one := pad_step(step, slice(0, 1), shape))
            if self._last_states:
                self._last_states.add(one, outputs[0])
            self._examples = [to_cpu(out)[:1] for out in outputs]
        if network := self._network:
            step = plan_step(batch, self._draft_groups)
            hidden = network.absorb(self._examples[1]) if network.is_head else None
            for shape in _announce(purpose, network.passes, choose):
                for module in range(network.modules):
                    outputs = network.run_pass(pad_step(step, slice(0, 1), shape), hidden, module)
                    self._draft_examples = [to_cpu(out)[:1] for out in outputs]

    def _warm_up_sampling(self, logits: PaddedLogits, in_flight: TokensInFlight | None) -> None:
        parts = []
        for size in logits.sizes:
            parts.append(SampledPart(slice(0, 1), *logits.rehearse(self._examples[0], size, False)))
            if self._last_states:
                logits(self._last_states.states, [0] * size, True)
        if in_flight:
            on_host = SampledPart(slice(0, 1), torch.tensor([0]), torch.zeros(1), on_host=True)
            in_flight.launch(SampledStep([], [], [*parts, on_host], {}, StepResult([])))
            in_flight.settle()

    def _warm_up_drafter_ends(self, network: PaddedNetwork) -> None:
        buckets = network.passes.buckets
        for rows in buckets.long_tokens if network.is_head else ():
            network.absorb(self._examples[1].expand(rows, -1))
        for rows in buckets.short_tokens:
            for module in range(network.modules):
                network.predict(self._draft_examples[0].expand(rows, -1), module)


def _announce(
    purpose: str, passes: Passes, choose: Callable[[Buckets], list[Shape]]
) -> Iterator[Shape]:
    """Each shape may take a compilation, so the log shows which one is running."""
    shapes, start = choose(passes.buckets), time.monotonic()
    subject = f"{purpose} of the {passes.network}"
    for number, shape in enumerate(shapes, 1):
        logger.info("%s, %d of %d: %s.", subject, number, len(shapes), shape)
        yield shape
    logger.info("%s took %.0f s.", subject, time.monotonic() - start)

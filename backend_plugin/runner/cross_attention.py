"""Cross-attention, in which a decoder's token sees every key of its request's encoder.

The device needs no new mask for that. It is shown each token as a request that decodes at the last
encoder position, from where causal attention sees all the keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backend_plugin.core.plan import GroupLayout, GroupPlan, Phase, StepPlan
from backend_plugin.runner.batch import Span, plan_spans
from backend_plugin.runner.buckets import Shape
from backend_plugin.runner.padding import SPARE_BLOCK, PaddedStep, pad_step


@dataclass(frozen=True)
class EncoderKeys:
    """Where the requests of one forward pass keep their encoders' keys and values."""

    length: int  # the same for every request
    # For each request, its blocks in each cache group. None for a request that has no encoder
    # input, such as a trial's, which uses the spare block.
    block_ids: Sequence[Sequence[Sequence[int]] | None]
    new: Sequence[int]  # the requests whose keys this pass writes, by their place in it

    def plan_reads(self, step: StepPlan, index: int, block_size: int) -> tuple[StepPlan, GroupPlan]:
        """What to pass to `plan_attention` for the queries of the cache group `index`."""
        owners = np.repeat(np.arange(len(step.seq_lens)), np.diff(step.query_starts)).tolist()
        plan = self._plan(owners, 1, Phase.DECODE, index, block_size)
        if isinstance(step, PaddedStep):
            tokens, blocks = step.shape.tokens, -(-self.length // block_size)
            shape = Shape(False, tokens, requests=tokens, width=1, blocks=tokens * blocks)
            plan = pad_step(plan, slice(0, len(owners)), shape)
        return _with_group(plan)

    def plan_writes(self, index: int, block_size: int) -> tuple[StepPlan, GroupPlan]:
        """The same for the new keys and values, which follow each other in the order of `new`."""
        return _with_group(self._plan(self.new, self.length, Phase.PREFILL, index, block_size))

    def _plan(
        self, requests: Sequence[int], tokens: int, phase: Phase, index: int, block_size: int
    ) -> StepPlan:
        """A plan for the last `tokens` encoder positions of each of the requests."""
        spare = [SPARE_BLOCK] * -(-self.length // block_size)
        tables = (self.block_ids[request] for request in requests)
        spans = [
            Span([0] * tokens, self.length - tokens, phase, [own[index] if own else spare])
            for own in tables
        ]
        return plan_spans(spans, {0: GroupLayout(block_size)})


def _with_group(plan: StepPlan) -> tuple[StepPlan, GroupPlan]:
    group = plan.groups[0]
    assert isinstance(group, GroupPlan)
    return plan, group

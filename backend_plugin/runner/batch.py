"""Builds the step plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from backend_plugin.core.plan import GroupLayout, GroupPlan, Phase, StepPlan
from backend_plugin.runner.recurrent import plan_states
from backend_plugin.runner.request import Work


@dataclass(frozen=True)
class Span:
    """Tokens of one request that a forward pass computes."""

    token_ids: Sequence[int]
    start: int  # the first one's position
    phase: Phase
    block_ids: Sequence[Sequence[int]]  # per cache group


def plan_step(batch: Sequence[Work], groups: Mapping[int, GroupLayout]) -> StepPlan:
    """The plan of the target model's pass over `batch`."""
    spans = [
        Span(work.token_ids, work.request.computed, work.phase, work.request.block_ids)
        for work in batch
    ]
    plan = plan_spans(spans, {i: group for i, group in groups.items() if not group.recurrent})
    for index, group in groups.items():
        if group.recurrent:
            plan.groups[index] = plan_states(batch, index, group.block_size)
    return plan


def plan_spans(spans: Sequence[Span], groups: Mapping[int, GroupLayout]) -> StepPlan:
    """The plan of a pass that uses attention groups only, such as a drafter's."""
    # Built in Python lists. A forward pass leaves the CPU's caches cold, which makes each of many
    # small NumPy calls slow.
    token_ids, positions, query_starts, seq_lens = list[int](), list[int](), [0], []
    for span in spans:
        token_ids += span.token_ids
        query_starts.append(len(token_ids))
        seq_lens.append(span.start + len(span.token_ids))
        positions += range(span.start, seq_lens[-1])
    return StepPlan(
        phases=tuple(span.phase for span in spans),
        token_ids=np.array(token_ids, np.int64),
        positions=np.array(positions, np.int64),
        query_starts=np.array(query_starts, np.int32),
        seq_lens=np.array(seq_lens, np.int32),
        groups={i: _plan_group(spans, i, group.block_size) for i, group in groups.items()},
    )


def _plan_group(spans: Sequence[Span], index: int, block_size: int) -> GroupPlan:
    table = np.zeros((len(spans), max(len(span.block_ids[index]) for span in spans)), np.int32)
    slots = list[int]()
    for row, span in enumerate(spans):
        blocks = span.block_ids[index]
        table[row, : len(blocks)] = blocks
        position, end = span.start, span.start + len(span.token_ids)
        while position < end:
            column, offset = divmod(position, block_size)
            first = blocks[column] * block_size + offset
            count = min(block_size - offset, end - position)
            slots += range(first, first + count)
            position += count
    return GroupPlan(block_size, table, np.array(slots, np.int64))

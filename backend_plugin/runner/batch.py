"""Builds the step plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from backend_plugin.core.plan import GroupLayout, GroupPlan, Phase, StatePlan, StepPlan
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
    """The target model's pass."""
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
    """A pass over attention groups."""
    counts = np.array([len(span.token_ids) for span in spans], np.int32)
    seq_lens = counts + np.array([span.start for span in spans], np.int32)
    query_starts = np.zeros(len(spans) + 1, np.int32)
    np.cumsum(counts, out=query_starts[1:])
    owners = np.repeat(np.arange(len(spans)), counts)
    positions = np.arange(len(owners), dtype=np.int64) + (seq_lens - query_starts[1:])[owners]

    plans: dict[int, GroupPlan | StatePlan] = {}
    for index, group in groups.items():
        tables = [span.block_ids[index] for span in spans]
        table = np.zeros((len(spans), max(map(len, tables))), np.int32)
        for row, blocks in zip(table, tables, strict=True):
            row[: len(blocks)] = blocks
        columns, offsets = np.divmod(positions, group.block_size)
        slots = table[owners, columns].astype(np.int64) * group.block_size + offsets
        plans[index] = GroupPlan(group.block_size, table, slots)

    return StepPlan(
        phases=tuple(span.phase for span in spans),
        token_ids=np.array([token for span in spans for token in span.token_ids], np.int64),
        positions=positions,
        query_starts=query_starts,
        seq_lens=seq_lens,
        groups=plans,
    )

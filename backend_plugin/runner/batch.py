"""Builds the step plan."""

from collections.abc import Sequence

import numpy as np

from backend_plugin.core.plan import GroupPlan, StepPlan
from backend_plugin.runner.request import Work


def plan_step(batch: Sequence[Work], block_sizes: Sequence[int]) -> StepPlan:
    """`block_sizes` has one entry per cache group."""
    counts = np.array([work.count for work in batch], np.int32)
    seq_lens = np.array([work.end for work in batch], np.int32)
    query_starts = np.zeros(len(batch) + 1, np.int32)
    np.cumsum(counts, out=query_starts[1:])
    owners = np.repeat(np.arange(len(batch)), counts)
    positions = np.arange(len(owners), dtype=np.int64) + (seq_lens - query_starts[1:])[owners]

    groups = []
    for index, block_size in enumerate(block_sizes):
        tables = [work.request.block_ids[index] for work in batch]
        table = np.zeros((len(batch), max(map(len, tables))), np.int32)
        for row, blocks in zip(table, tables, strict=True):
            row[: len(blocks)] = blocks
        columns, offsets = np.divmod(positions, block_size)
        slots = table[owners, columns].astype(np.int64) * block_size + offsets
        groups.append(GroupPlan(block_size, table, slots))

    return StepPlan(
        phases=tuple(work.phase for work in batch),
        token_ids=np.array([token for work in batch for token in work.token_ids], np.int64),
        positions=positions,
        query_starts=query_starts,
        seq_lens=seq_lens,
        groups=tuple(groups),
    )

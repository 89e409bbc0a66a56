"""Chunked local attention, as in Llama 4: a token sees only the keys in its own chunk.

Chunks are fixed ranges of positions, and have nothing to do with chunked prefill. The device needs
no mask for them, because it is shown each chunk as a request of its own.
"""

from dataclasses import replace

import numpy as np

from backend_plugin.core.plan import GroupPlan, Phase, StepPlan


def split_into_chunks(
    step: StepPlan, group: GroupPlan, chunk_size: int
) -> tuple[StepPlan, GroupPlan]:
    """What to pass to `plan_attention` for the group's layers that attend within chunks.

    A request whose new tokens cross into another chunk becomes several requests. Tokens and slots
    keep their order. `chunk_size` must be a multiple of the block size.
    """
    step = step.seen_by(group)
    positions = step.positions % chunk_size
    starts = np.union1d(step.query_starts, np.flatnonzero(positions == 0)).astype(np.int32)
    owners = np.searchsorted(step.query_starts, starts[:-1], side="right") - 1
    lengths = (positions[starts[1:] - 1] + 1).astype(np.int32)

    first_columns = (step.positions - positions)[starts[:-1]] // group.block_size
    counts = -(-lengths // group.block_size)
    offsets = np.arange(counts.max())
    columns = first_columns[:, None] + np.minimum(offsets, counts[:, None] - 1)
    table = group.block_table[owners[:, None], columns]
    table[offsets >= counts[:, None]] = 0

    phases = tuple(
        Phase.PREFILL if step.phases[owner] is Phase.CHUNK and at == 0 else step.phases[owner]
        for owner, at in zip(owners.tolist(), positions[starts[:-1]].tolist(), strict=True)
    )
    chunks = GroupPlan(group.block_size, table, group.slots)
    split = replace(step, phases=phases, positions=positions, query_starts=starts, seq_lens=lengths)
    return split, chunks

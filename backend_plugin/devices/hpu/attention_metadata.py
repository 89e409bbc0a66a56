"""Index tensors for attention, whose shapes depend only on the pass's bucket."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backend_plugin.core.plan import GroupPlan, StepPlan
from backend_plugin.devices.hpu.pieces import Piece, pieces_of, upload
from backend_plugin.runner.padding import SPARE_BLOCK, pad


@dataclass(frozen=True)
class PrefillMetadata:
    """One request's piece. Its keys are read in order from position 0."""

    tokens: slice
    positions: Tensor  # [tokens]; padding repeats the last
    blocks: Tensor | None  # None where the piece starts its sequence, and reads only its own slots


@dataclass(frozen=True)
class FlatMetadata:
    """The blocks of all requests in one list, so that the work grows with their total only."""

    tokens: slice
    requests: int
    blocks: Tensor  # [blocks]
    owners: Tensor  # [blocks]: a request, or `requests` for padding
    queries: Tensor  # [blocks, width]: the owner's tokens
    distances: Tensor  # [blocks, width]: from the block's first key to each of those
    cells: Tensor  # [tokens]: each token's place in [requests, width]


@dataclass(frozen=True)
class AttentionMetadata:
    slots: Tensor
    pieces: tuple[PrefillMetadata | FlatMetadata, ...]


def plan_attention(step: StepPlan, group: GroupPlan, device: torch.device) -> AttentionMetadata:
    step = step.seen_by(group)
    pieces = (
        (_plan_prefill if piece.shape.long else _plan_flat)(step, group, piece, device)
        for piece in pieces_of(step)
    )
    return AttentionMetadata(upload(group.slots, device), tuple(pieces))


def _plan_prefill(
    step: StepPlan, group: GroupPlan, piece: Piece, device: torch.device
) -> PrefillMetadata:
    positions, blocks = step.positions[piece.tokens][piece.grid[0]], None
    if piece.shape.blocks or positions[0]:
        held = group.block_table[piece.requests][0, : positions[-1] // group.block_size + 1]
        blocks = upload(pad(held, piece.shape.blocks or len(held), SPARE_BLOCK), device)
    return PrefillMetadata(piece.tokens, upload(positions, device), blocks)


def _plan_flat(
    step: StepPlan, group: GroupPlan, piece: Piece, device: torch.device
) -> FlatMetadata:
    table, requests = group.block_table[piece.requests], piece.shape.requests
    first_keys = np.arange(table.shape[1]) * group.block_size
    owners, columns = np.nonzero(first_keys < step.seq_lens[piece.requests, None])
    queries, size = piece.grid[owners], piece.shape.blocks or len(owners)
    distances = step.positions[piece.tokens][queries] - first_keys[columns, None]
    arrays = (
        pad(table[owners, columns], size, SPARE_BLOCK),
        pad(owners, size, requests),
        pad(queries, size),
        pad(distances, size, -1),  # a negative distance hides every key of a padding block
        piece.cells,
    )
    return FlatMetadata(piece.tokens, requests, *(upload(array, device) for array in arrays))

"""Index tensors for attention, whose shapes depend only on the pass's bucket."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backend_plugin.core.plan import GroupPlan, StepPlan
from backend_plugin.devices.hpu.masks import (
    FlatMasks,
    PrefillMasks,
    encoder_bias,
    flat_masks,
    prefill_masks,
)
from backend_plugin.devices.hpu.pieces import Piece, pieces_of, upload
from backend_plugin.runner.padding import SPARE_BLOCK, pad


@dataclass(frozen=True)
class PrefillMetadata:
    """One request's piece. Its keys are read in order from position 0."""

    tokens: slice
    positions: Tensor  # [tokens]; padding repeats the last
    blocks: Tensor | None  # None where the piece starts its sequence, and reads only its own slots
    keys: int

    def make_masks(self, window: int, dtype: torch.dtype) -> PrefillMasks:
        return prefill_masks(self.positions, self.keys, window, dtype)


@dataclass(frozen=True)
class FlatMetadata:
    """The blocks of all requests in one list, so that the work grows with their total only."""

    tokens: slice
    requests: int
    block_size: int
    blocks: Tensor  # [blocks]
    owners: Tensor  # [blocks]: a request, or `requests` for padding
    queries: Tensor  # [blocks, width]: the owner's tokens
    distances: Tensor  # [blocks, width]: from the block's first key to each of those
    cells: Tensor  # [tokens]: each token's place in [requests, width]

    def behind(self) -> Tensor:
        """[blocks, width, keys]: how far each key lies behind each query."""
        return self.distances[..., None] - torch.arange(self.block_size, device=self.blocks.device)

    def make_masks(self, window: int, dtype: torch.dtype) -> FlatMasks:
        return flat_masks(self.behind(), self.owners, self.requests, window)


@dataclass(frozen=True)
class AttentionMetadata:
    slots: Tensor
    block_size: int
    pieces: tuple[PrefillMetadata | FlatMetadata, ...]
    _masks: dict[tuple[int, torch.dtype], list[Any]] = field(default_factory=dict)

    def masks(self, window: int, dtype: torch.dtype) -> list[Any]:
        """Each piece's masks. They are built for the first layer that asks."""
        if (window, dtype) not in self._masks:
            self._masks[window, dtype] = [piece.make_masks(window, dtype) for piece in self.pieces]
        return self._masks[window, dtype]


@dataclass(frozen=True)
class EncoderMetadata:
    sequences: Tensor  # [tokens]: the number of each token's sequence. The padding forms one more.
    _masks: dict[tuple[int, torch.dtype], Tensor] = field(default_factory=dict)

    def masks(self, window: int, dtype: torch.dtype) -> Tensor:
        if (window, dtype) not in self._masks:
            self._masks[window, dtype] = encoder_bias(self.sequences, window, dtype)
        return self._masks[window, dtype]


def plan_attention(step: StepPlan, group: GroupPlan, device: torch.device) -> AttentionMetadata:
    step = step.seen_by(group)
    pieces = (
        (_plan_prefill if piece.shape.long else _plan_flat)(step, group, piece, device)
        for piece in pieces_of(step)
    )
    return AttentionMetadata(upload(group.slots, device), group.block_size, tuple(pieces))


def _plan_prefill(
    step: StepPlan, group: GroupPlan, piece: Piece, device: torch.device
) -> PrefillMetadata:
    positions, blocks = step.positions[piece.tokens][piece.grid[0]], None
    if piece.shape.blocks or positions[0]:
        held = group.block_table[piece.requests][0, : positions[-1] // group.block_size + 1]
        blocks = upload(pad(held, piece.shape.blocks or len(held), SPARE_BLOCK), device)
    keys = len(positions) if blocks is None else len(blocks) * group.block_size
    return PrefillMetadata(piece.tokens, upload(positions, device), blocks, keys)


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
    tensors = (upload(array, device) for array in arrays)
    return FlatMetadata(piece.tokens, requests, group.block_size, *tensors)

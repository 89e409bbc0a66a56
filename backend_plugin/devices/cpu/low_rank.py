"""The CPU's ops for LoRA adapters. csrc/low_rank/problem.h describes the layout of a slot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.low_rank import Factors, LowRankShape
from backend_plugin.devices.cpu.huge_pages import HugePages
from backend_plugin.devices.cpu.packing import PANEL_OUTPUTS

_DEPTH_MULTIPLE = 4  # kLowRankDepthMultiple


@dataclass(frozen=True, slots=True)
class PackedFactors:
    shape: LowRankShape
    packed: Tensor  # [slots, elements]
    ranks: Tensor  # int32 [slots, parts]: even numbers, and 0 for a part without factors
    part_outputs: Tensor  # int32 [parts]


class CpuLowRankOps:
    def __init__(self, library: Any) -> None:
        # The tables have pages of their own, which take no memory until an adapter is put there.
        self._factor_pages = HugePages()
        self._pack_factor = library.pack_weight.default
        self._add_low_rank = library.add_low_rank.default

    def create_low_rank(self, shape: LowRankShape) -> PackedFactors:
        rank, parts = _round_up(shape.max_rank, 2), len(shape.part_outputs)
        elements = _round_up(parts * rank, PANEL_OUTPUTS) * _round_up(shape.inputs, _DEPTH_MULTIPLE)
        elements += rank * sum(_round_up(size, PANEL_OUTPUTS) for size in shape.part_outputs)
        return PackedFactors(
            shape,
            self._factor_pages.empty((shape.slots, elements), shape.dtype),
            torch.zeros(shape.slots, parts, dtype=torch.int32),
            torch.tensor(shape.part_outputs, dtype=torch.int32),
        )

    def set_low_rank(
        self, table: PackedFactors, slot: int, parts: Sequence[Factors | None]
    ) -> None:
        ranks = [_round_up(len(part.a), 2) if part else 0 for part in parts]
        given = [(part, rank) for part, rank in zip(parts, ranks, strict=True) if part]
        if given:
            depth = _round_up(table.shape.inputs, _DEPTH_MULTIPLE)
            stacked = torch.cat([_padded(part.a, rank, depth) for part, rank in given])
            free = table.packed[slot]
            for matrix in (stacked, *(_padded(part.b, len(part.b), rank) for part, rank in given)):
                outputs, inputs = matrix.shape
                size = _round_up(outputs, PANEL_OUTPUTS) * inputs
                self._pack_factor(free[:size].view(1, -1, inputs, PANEL_OUTPUTS), matrix[None])
                free = free[size:]
        table.ranks[slot] = table.ranks.new_tensor(ranks)

    def add_low_rank(self, out: Tensor, x: Tensor, table: PackedFactors, slots: Tensor) -> None:
        self._add_low_rank(out, x, table.packed, table.ranks, table.part_outputs, slots)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape != (rows, columns):
        matrix = functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix)))
    return matrix.contiguous()

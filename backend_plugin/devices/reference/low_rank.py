"""The definition of the ops of LoRA adapters.

Every token is multiplied by every slot, and the other slots' results are then dropped. That wastes
arithmetic, but no shape depends on a value, so a device that compiles its graphs can use it too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.low_rank import Factors, LowRankShape


@dataclass(frozen=True)
class PaddedFactors:
    """Each part's factors for all slots. A rank below the highest is padded with zeros."""

    a: tuple[Tensor, ...]  # [slots, max_rank, inputs]
    b: tuple[Tensor, ...]  # [slots, max_rank, outputs]


class LowRankOps:
    device: torch.device

    def create_low_rank(self, shape: LowRankShape) -> Any:
        def zeros(size: int) -> Tensor:
            sizes = shape.slots, shape.max_rank, size
            return torch.zeros(sizes, dtype=shape.dtype, device=self.device)

        return PaddedFactors(
            tuple(zeros(shape.inputs) for _ in shape.part_outputs),
            tuple(map(zeros, shape.part_outputs)),
        )

    def set_low_rank(self, table: Any, slot: int, parts: Sequence[Factors | None]) -> None:
        for a, b, part in zip(table.a, table.b, parts, strict=True):
            given = (part.a, part.b.T) if part else (None, None)
            for stored, factor in zip((a, b), given, strict=True):
                # It is padded on the CPU, so that the device copies one shape whatever the rank.
                padded = torch.zeros(stored.shape[1:], dtype=stored.dtype, device="cpu")
                if factor is not None:
                    padded[: len(factor)] = factor
                stored[slot].copy_(padded)

    def add_low_rank(self, out: Tensor, x: Tensor, table: Any, slots: Tensor) -> None:
        numbers = torch.arange(len(table.a[0]), dtype=slots.dtype, device=slots.device)
        is_own = (slots[:, None] == numbers)[:, :, None]
        changes = []
        for a, b in zip(table.a, table.b, strict=True):
            inner = functional.linear(x, a.flatten(0, 1)).unflatten(1, a.shape[:2])
            # Another slot's result may have overflowed, so multiplying it by zero would not do.
            changes.append(torch.where(is_own, inner, 0).flatten(1) @ b.flatten(0, 1))
        out.add_(torch.cat(changes, 1))

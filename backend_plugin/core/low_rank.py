"""The operations that a device provides for LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

NO_ADAPTER = -1  # the slot of a token that the base model computes


class Factors(NamedTuple):
    """An adapter's change to one matrix, `b @ a`. The adapter's scale is already part of `b`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


@dataclass(frozen=True)
class LowRankShape:
    """The size of a linear layer's table, which holds one adapter in each slot.

    A fused layer has several parts, such as queries, keys and values. Each has its own factors, and
    its outputs follow those of the part before it.
    """

    slots: int
    max_rank: int
    inputs: int
    part_outputs: tuple[int, ...]
    dtype: torch.dtype


class LowRankOps(Protocol):
    """A part of `Ops`."""

    def create_low_rank(self, shape: LowRankShape) -> Any:
        """Return a table whose slots are all empty, in whatever form the device likes."""

    def set_low_rank(self, table: Any, slot: int, parts: Sequence[Factors | None]) -> None:
        """Replace what the slot holds. None leaves a part as the base model has it.

        The factors are finite and in CPU memory. The table's tensors must be changed in place,
        because recorded and compiled passes go on reading them.
        """

    def add_low_rank(self, out: Tensor, x: Tensor, table: Any, slots: Tensor) -> None:
        """Add `b @ a @ x[token]` to `out[token]`, with the factors in slot `slots[token]`.

        `x` is [tokens, inputs] and `out` is [tokens, outputs]. `slots` is int32, and a token whose
        slot is NO_ADAPTER keeps its values.
        """

"""Quantized weights with two levels of scales, as GGUF's Q4_K has them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backend_plugin.core.integers import GROUP_MULTIPLE
from backend_plugin.core.quantized import (
    Encoding,
    Grouping,
    QuantizedWeight,
    WeightFormat,
    split_nibbles,
    spread_groups,
)

SUPERBLOCK_INPUTS = 256


@dataclass(frozen=True)
class SuperblockWeight(QuantizedWeight):
    """weight[output, input] = scale[output, group] * code - minimum[output, group]

    A group is 32 inputs. Its scale and its minimum are each a small integer times a factor, which
    the eight groups of a superblock share.
    """

    dtype: torch.dtype
    codes: Tensor  # uint8 [outputs, inputs / 2]: two codes, the earlier one in the low bits
    multiples: Tensor  # int8 [outputs, groups, 2]: for the scale, and for the minimum
    factors: Tensor  # float16 [outputs, superblocks, 2]: the same

    @property
    def format(self) -> WeightFormat:
        levels = tuple(range(16))
        return WeightFormat(Encoding.UINT4, Grouping.SCALES_AND_MINIMUMS, GROUP_MULTIPLE, levels)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.codes), 2 * self.codes.shape[1]))

    def dense(self) -> Tensor:
        inputs = self.shape[1]
        scales, minimums = (
            spread_groups(self.factors[..., part], SUPERBLOCK_INPUTS, inputs)
            * spread_groups(self.multiples[..., part], GROUP_MULTIPLE, inputs)
            for part in range(2)
        )
        return (scales * split_nibbles(self.codes) - minimums).to(self.dtype)

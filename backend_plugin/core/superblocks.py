"""Quantized weights with two levels of scales, as GGUF's Q4_K and Q6_K have them."""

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
SIX_BIT_GROUP = 16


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


@dataclass(frozen=True)
class SixBitWeight(QuantizedWeight):
    """weight[output, input] = factor[output, superblock] * multiple[output, group] * (code - 32)

    A group is 16 inputs.
    """

    dtype: torch.dtype
    codes: Tensor  # uint8 [outputs, inputs], below 64
    multiples: Tensor  # int8 [outputs, groups]
    factors: Tensor  # float16 [outputs, superblocks]

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(Encoding.INT6, Grouping.SUPERBLOCK_SCALES, SIX_BIT_GROUP)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dense(self) -> Tensor:
        inputs = self.shape[1]
        scales = spread_groups(self.factors, SUPERBLOCK_INPUTS, inputs)
        scales = scales * spread_groups(self.multiples, SIX_BIT_GROUP, inputs)
        return (scales * (self.codes.float() - 32)).to(self.dtype)

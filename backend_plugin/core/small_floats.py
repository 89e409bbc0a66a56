"""Quantized weights whose values are 8-bit or 4-bit floats."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backend_plugin.core.quantized import (
    Encoding,
    Grouping,
    QuantizedWeight,
    WeightFormat,
    split_nibbles,
    spread_groups,
)

# Twice the value of each E2M1 code. These are whole numbers, so integer kernels can multiply them.
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4_GROUP, NVFP4_GROUP = 32, 16


@dataclass(frozen=True)
class Float8Weight(QuantizedWeight):
    """weight[output, input] = scale[output, group] * code"""

    dtype: torch.dtype
    codes: Tensor  # float8_e4m3fn [outputs, inputs], without a NaN
    scales: Tensor  # float32 [outputs, groups]
    group_size: int  # a multiple of 32, up to 256

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(Encoding.FLOAT8, Grouping.NONE, self.group_size)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dense(self) -> Tensor:
        scales = spread_groups(self.scales, self.group_size, self.shape[1])
        return (self.codes.float() * scales).to(self.dtype)


@dataclass(frozen=True)
class Float4Weight(QuantizedWeight):
    """weight[output, input] = scale[output] * group_scale[output, group] * code

    The type of the group scales tells MXFP4 from NVFP4.
    """

    dtype: torch.dtype
    codes: Tensor  # uint8 [outputs, inputs / 2]: two E2M1 codes, the earlier one in the low bits
    scales: Tensor  # float32 [outputs]
    # [outputs, groups]. MXFP4 has a uint8 exponent for every 32 inputs, which stands for
    # 2^(exponent - 127). NVFP4 has a float8_e4m3fn for every 16.
    group_scales: Tensor

    @property
    def format(self) -> WeightFormat:
        if self.group_scales.dtype == torch.uint8:
            return WeightFormat(Encoding.FLOAT4, Grouping.POWERS_OF_TWO, MXFP4_GROUP, DOUBLED_E2M1)
        return WeightFormat(Encoding.FLOAT4, Grouping.FLOAT8_SCALES, NVFP4_GROUP, DOUBLED_E2M1)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.codes), 2 * self.codes.shape[1]))

    def dense(self) -> Tensor:
        values = self.scales.new_tensor(DOUBLED_E2M1)[split_nibbles(self.codes).int()] / 2
        groups = self.group_scales
        if groups.dtype == torch.uint8:
            # The smallest scale, 2^-127, is subnormal in float32, and is taken as zero.
            groups = (groups.int() << 23).view(torch.float32)
        scales = spread_groups(groups, self.format.group_size, self.shape[1])
        return (values * (self.scales[:, None] * scales)).to(self.dtype)

"""Quantized weights whose values are 8-bit or 4-bit integers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backend_plugin.core.quantized import (
    Encoding,
    Grouping,
    QuantizedWeight,
    WeightFormat,
    spread_groups,
)

# The number of inputs that share a scale is always a multiple of this.
GROUP_MULTIPLE = 32

# The levels of a 4-bit checkpoint.
EVEN_LEVELS = tuple(range(-8, 8))
# The levels of `--quantization int4`. They lie closer together near zero, where most weights are.
# A group's scale takes the sign that puts its largest weight near the first level, so the last
# level need not be as large. They fit in 6 bits, which AVX2 multiplies much faster than 8.
NORMAL_LEVELS = (-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 21, 27)


@dataclass(frozen=True)
class IntegerWeight(QuantizedWeight):
    """weight[output, input] = scale[output] * group_scale[output, group] * (level - zero)"""

    dtype: torch.dtype
    codes: Tensor  # int8 [outputs, inputs]: the levels themselves, or indices into `levels`
    scales: Tensor  # float32 [outputs]
    levels: tuple[int, ...] | None = None  # the value of each 4-bit code; None for 8 bits
    group_size: int = GROUP_MULTIPLE
    group_scales: Tensor | None = None  # int8 or float16 [outputs, groups]
    zeros: Tensor | None = None  # int8 [outputs, groups]; only beside float16 group scales
    # True if the checkpoint was calibrated for inputs that are rounded to 8 bits, as in W8A8.
    rounds_inputs: bool = False

    @classmethod
    def evenly_spaced(
        cls,
        dtype: torch.dtype,
        bits: int,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        group_size: int,
        *,
        keep_zeros: bool = False,
    ) -> "IntegerWeight":
        """Build from a checkpoint's signed values. `scales` and `zeros` are [outputs, groups].

        Zero points that are all 0 are dropped, unless `keep_zeros` is set.
        """
        codes, levels = (values + 8, EVEN_LEVELS) if bits == 4 else (values, None)
        scales = scales.float()
        if zeros is not None and not (keep_zeros or zeros.any()):
            zeros = None
        if scales.shape[1] == 1:
            if zeros is None:
                return cls(dtype, codes, scales[:, 0].contiguous(), levels)
            group_size = -(-values.shape[1] // GROUP_MULTIPLE) * GROUP_MULTIPLE
        # Group scales are stored as float16, whose range is narrow. Each row's are divided by a
        # power of two that puts the largest just below 2^15, which keeps 16-bit scales exact.
        # The exponent is read from the bits, since not every device has `frexp`.
        exponents = scales.abs().amax(1).view(torch.int32) // 2**23 - 126
        powers = torch.exp2((exponents - 15).clamp(min=-126).float())
        return cls(
            dtype, codes, powers, levels, group_size, (scales / powers[:, None]).half(), zeros
        )

    @property
    def format(self) -> WeightFormat:
        if self.group_scales is None:
            grouping = Grouping.NONE
        elif self.group_scales.dtype == torch.int8:
            grouping = Grouping.INT8_SCALES
        elif self.zeros is None:
            grouping = Grouping.FLOAT16_SCALES
        else:
            grouping = Grouping.FLOAT16_SCALES_AND_ZEROS
        encoding = Encoding.INT4 if self.levels else Encoding.INT8
        return WeightFormat(encoding, grouping, self.group_size, self.levels or ())

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dense(self) -> Tensor:
        def spread(per_group: Tensor) -> Tensor:
            return spread_groups(per_group, self.group_size, self.codes.shape[1])

        values, scales = self.codes.float(), self.scales[:, None]
        if self.levels is not None:
            values = values.new_tensor(self.levels)[self.codes.int()]
        if self.zeros is not None:
            values -= spread(self.zeros)
        if self.group_scales is not None:
            scales = scales * spread(self.group_scales)
        return (values * scales).to(self.dtype)

"""Weights of 8-bit or 4-bit integers, in the form in which devices are given them."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A group of inputs that shares a scale is a multiple of this.
GROUP_MULTIPLE = 32

EVEN_LEVELS = tuple(range(-8, 8))
# Closer together near zero, where most weights are. A block's scale takes the sign that puts its
# largest weight near the first level, so the other end need not reach as far.
NORMAL_LEVELS = (-127, -102, -81, -64, -49, -36, -24, -12, -1, 11, 23, 36, 50, 66, 85, 108)


@dataclass(frozen=True)
class IntegerWeight:
    """weight[output, input] = scale[output] * group_scale[output, group] * (level - zero)"""

    dtype: torch.dtype  # that it stands for
    codes: Tensor  # int8 [outputs, inputs]: the levels themselves, or indices into `levels`
    scales: Tensor  # float32 [outputs]
    levels: tuple[int, ...] | None = None  # the 16 of a 4-bit weight
    group_size: int = GROUP_MULTIPLE
    group_scales: Tensor | None = None  # int8 or float16 [outputs, groups]
    zeros: Tensor | None = None  # int8 [outputs, groups]; only beside float16 group scales

    @classmethod
    def evenly_spaced(
        cls,
        dtype: torch.dtype,
        bits: int,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        group_size: int,
    ) -> "IntegerWeight":
        """From a checkpoint's signed values, with scales and zeros of [outputs, groups]."""
        codes, levels = (values + 8, EVEN_LEVELS) if bits == 4 else (values, None)
        scales, zeros = scales.float(), zeros if zeros is not None and zeros.any() else None
        if scales.shape[1] == 1:
            if zeros is None:
                return cls(dtype, codes, scales[:, 0].contiguous(), levels)
            group_size = -(-values.shape[1] // GROUP_MULTIPLE) * GROUP_MULTIPLE
        # Moved by a power of two to the top of float16's range, 16-bit scales stay exact.
        exponents = scales.abs().amax(1).frexp().exponent
        units = torch.exp2((exponents - 15).clamp(min=-126).float())
        return cls(dtype, codes, units, levels, group_size, (scales / units[:, None]).half(), zeros)

    def dense(self) -> Tensor:
        def spread(per_group: Tensor) -> Tensor:
            return per_group.float().repeat_interleave(self.group_size, 1)[:, : self.codes.shape[1]]

        values, scales = self.codes.float(), self.scales[:, None]
        if self.levels is not None:
            values = values.new_tensor(self.levels)[self.codes.int()]
        if self.zeros is not None:
            values -= spread(self.zeros)
        if self.group_scales is not None:
            scales = scales * spread(self.group_scales)
        return (values * scales).to(self.dtype)

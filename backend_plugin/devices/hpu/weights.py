"""Quantized weights, in the forms in which they stay on the card.

They are packed on the host, because a card has little arithmetic for bytes, and compiles a graph
for each shape that it meets.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.integers import EVEN_LEVELS, IntegerWeight
from backend_plugin.core.small_floats import Float8Weight
from backend_plugin.devices.hpu.vendor import Bridge

E4M3 = torch.float8_e4m3fn
_CODES_PER_WORD = 8
_MIDDLE_CODE = 8

_Holder = TypeVar("_Holder")


def moved(holder: _Holder, device: torch.device | str) -> _Holder:
    """A copy of a dataclass, with its tensors on the device."""
    changed: Any = holder
    return replace(changed, **{name: x.to(device) for name, x in _tensors(holder).items()})


def joined(matrices: Iterable[_Holder]) -> _Holder:
    """One matrix, in which the stored rows of all the given ones follow each other."""
    first, *others = matrices
    tensors = {
        name: torch.cat([own, *(getattr(other, name) for other in others)])
        for name, own in _tensors(first).items()
    }
    changed: Any = first
    return replace(changed, **tensors)


def _tensors(holder: Any) -> dict[str, Tensor]:
    values = {field.name: getattr(holder, field.name) for field in fields(holder)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class FourBitMatrix:
    """What `convert_from_uint4` takes. An int32 holds eight outputs, from its lowest bits up."""

    words: Tensor  # [inputs, outputs / 8]
    scales: Tensor  # [groups, outputs], in the model's dtype
    zeros: Tensor  # [groups, outputs / 8]

    @staticmethod
    def obstacle(weight: IntegerWeight) -> str | None:
        """The kind of weight that this is, if it is one that cannot be packed."""
        outputs, inputs = weight.shape
        if weight.levels != EVEN_LEVELS:
            return "4-bit weights with uneven levels" if weight.levels else "8-bit integer weights"
        if outputs % _CODES_PER_WORD:
            return f"4-bit weights whose outputs are not a multiple of {_CODES_PER_WORD}"
        groups = 1 if weight.group_scales is None else weight.group_scales.shape[1]
        if groups > 1 and inputs % weight.group_size:
            return "4-bit weights whose last group is short"
        return None

    @classmethod
    def pack(cls, weight: IntegerWeight) -> "FourBitMatrix":
        scales = weight.scales[:, None]
        if weight.group_scales is not None:
            scales = scales * weight.group_scales.float()
        zeros = torch.zeros_like(scales, dtype=torch.int8) if weight.zeros is None else weight.zeros
        scales = scales.T.to(weight.dtype).contiguous()
        return cls(_words(weight.codes.T), scales, _words(zeros.T + _MIDDLE_CODE))

    def widen(self, bridge: Bridge) -> Tensor:
        """Floats, as [inputs, outputs]."""
        return bridge.widen_four_bits(self.words, self.scales, self.zeros)


def _words(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    pairs = codes[:, 0::2] | codes[:, 1::2] << 4
    return pairs.flatten().view(torch.int32).view(len(codes), -1)


@dataclass(frozen=True)
class Float8Matrix:
    """What `fp8_gemm_v2` takes: E4M3 codes, with one scale for each output."""

    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [outputs]
    dtype: torch.dtype
    largest: float  # the card's largest E4M3 value

    @staticmethod
    def fits(weight: Float8Weight) -> bool:
        return bool((weight.scales == weight.scales[:, :1]).all())

    @classmethod
    def pack(cls, weight: Float8Weight, largest: float) -> "Float8Matrix":
        codes, scales = _within(weight, largest)
        return cls(codes.contiguous(), scales[:, 0].contiguous(), weight.dtype, largest)

    def multiply(self, bridge: Bridge, x: Tensor, bias: Tensor | None) -> Tensor:
        """Each token's inputs are rounded to E4M3, with a scale of their own."""
        rows = x.reshape(-1, x.shape[-1])
        # The floor keeps a row of zeros, such as padding, from dividing by zero.
        scales = rows.abs().amax(1, keepdim=True).float().clamp(min=2**-60) / self.largest
        codes = bridge.round_to_float8(rows, 1 / scales)
        out = bridge.multiply_float8(codes, scales, self.codes, self.scales, bias, x.dtype)
        return out.view(*x.shape[:-1], len(self.codes))

    def widen(self, bridge: Bridge) -> Tensor:
        """Floats, as [outputs, inputs]."""
        return (self.codes.to(self.dtype) * self.scales[:, None]).to(self.dtype)


@dataclass(frozen=True)
class GroupedFloat8Matrix:
    """E4M3 codes with a scale for each group of inputs, which no op of Intel's multiplies."""

    codes: Tensor  # [outputs, inputs], with zeros to fill the last group
    scales: Tensor  # [outputs, groups, 1], in the model's dtype
    inputs: int

    @classmethod
    def pack(cls, weight: Float8Weight, largest: float) -> "GroupedFloat8Matrix":
        codes, scales = _within(weight, largest)
        inputs = weight.shape[1]
        if scales.shape[1] > 1:
            filling = (0, -inputs % weight.group_size)
            codes = functional.pad(codes.view(torch.uint8), filling).view(E4M3)
        return cls(codes.contiguous(), scales[..., None].to(weight.dtype), inputs)

    def widen(self, bridge: Bridge) -> Tensor:
        """Floats, as [outputs, inputs]."""
        groups = self.codes.to(self.scales.dtype).unflatten(1, (self.scales.shape[1], -1))
        return (groups * self.scales).flatten(1)[:, : self.inputs]


def _within(weight: Float8Weight, largest: float) -> tuple[Tensor, Tensor]:
    """The codes and scales for a card whose E4M3 values end at `largest`.

    A checkpoint's end at 448. Halving them is exact, except for the last bit of those below 2^-5.
    """
    if largest >= torch.finfo(E4M3).max:
        return weight.codes, weight.scales
    return (weight.codes.bfloat16() / 2).to(E4M3), weight.scales * 2

"""How checkpoints store a linear layer of 8-bit or 4-bit floats."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.core.small_floats import MXFP4_GROUP, NVFP4_GROUP, Float4Weight, Float8Weight
from backend_plugin.host.quantization.formats import SCALE_BYTES, Format, Stored, Unpacked

_E4M3 = torch.float8_e4m3fn
# The largest group of a `Float8Weight`. A scale that more inputs share is repeated.
_LARGEST_FLOAT8_GROUP = 256


class FloatFormat(Format):
    @property
    def may_have_zeros(self) -> bool:
        return False

    def flaw(self, kind: str, tensor: Tensor) -> str | None:
        if tensor.dtype != _E4M3:
            return super().flaw(kind, tensor)
        # The two NaNs are 0x7f and 0xff: the largest signed byte, and the largest unsigned one.
        signed, unsigned = (tensor.view(dtype).amax() for dtype in (torch.int8, torch.uint8))
        return "holds a value that is not a number" if signed == 0x7F or unsigned == 0xFF else None


@dataclass(frozen=True)
class Float8(FloatFormat):
    """E4M3 codes. A block of `block_outputs` by `group_size` weights shares a scale."""

    bits: int = field(default=8, init=False)
    block_outputs: int = 1  # 0 where the whole layer has a single scale
    scale_name: str = "weight_scale"
    flat_scales: bool = False  # whether one scale for each output is stored as a vector

    @property
    def output_multiple(self) -> int:
        return self.block_outputs or 1

    def stored(self, parts: Sequence[int], inputs: int) -> dict[str, Stored]:
        outputs = sum(parts)
        if not self.block_outputs:
            scales = Stored((len(parts),), torch.float32)
        elif self.flat_scales:
            scales = Stored((outputs,), torch.float32, 0)
        else:
            scales = self._per_group(-(-outputs // self.block_outputs), inputs, 0)
            scales = scales._replace(is_blocked=self.block_outputs > 1)
        return {"weight": Stored((outputs, inputs), _E4M3, 0, 1), self.scale_name: scales}

    def unpack(self, tensors: Mapping[str, Tensor], parts: Sequence[int], inputs: int) -> Unpacked:
        scales = tensors[self.scale_name]
        if self.block_outputs:
            scales = scales.view(len(scales), -1).repeat_interleave(self.block_outputs, 0)
        else:
            scales = self._for_each_output(scales, parts)[:, None]
        return Unpacked(tensors["weight"].view(torch.uint8), scales[: sum(parts)], None)

    def weight(
        self, dtype: torch.dtype, unpacked: Unpacked, *, keep_zeros: bool = False
    ) -> QuantizedWeight:
        inputs = unpacked.values.shape[1]
        firsts = torch.arange(0, inputs, self._kernel_group, device=unpacked.scales.device)
        scales = unpacked.scales[:, firsts // (self.group_size or inputs)]
        return Float8Weight(dtype, unpacked.values.view(_E4M3), scales, self._kernel_group)

    def row_bytes(self, inputs: int) -> int:
        return -(-inputs // self._kernel_group) * (self._kernel_group + SCALE_BYTES)

    @property
    def _kernel_group(self) -> int:
        return math.gcd(self.group_size, _LARGEST_FLOAT8_GROUP)


@dataclass(frozen=True)
class Float4(FloatFormat):
    """E2M1 codes, two in a byte, and a byte for the scale of each group."""

    bits: int = field(default=4, init=False)
    codes_name: str = "weight_packed"

    def weight(
        self, dtype: torch.dtype, unpacked: Unpacked, *, keep_zeros: bool = False
    ) -> QuantizedWeight:
        codes, groups, _, scales = unpacked
        if scales is None:
            return Float4Weight(dtype, codes, codes.new_ones(len(codes)).float(), groups)
        return Float4Weight(dtype, codes, scales, groups.view(_E4M3))

    def row_bytes(self, inputs: int) -> int:
        return inputs // 2 + inputs // self.group_size + SCALE_BYTES

    @property
    def input_multiple(self) -> int:
        return self.group_size

    def _codes_and_scales(self, outputs: int, inputs: int, dtype: torch.dtype) -> dict[str, Stored]:
        return {
            self.codes_name: Stored((outputs, inputs // 2), torch.uint8, 0, 1),
            "weight_scale": Stored((outputs, inputs // self.group_size), dtype, 0, 1),
        }


@dataclass(frozen=True)
class Mxfp4(Float4):
    group_size: int = field(default=MXFP4_GROUP, init=False)

    def stored(self, parts: Sequence[int], inputs: int) -> dict[str, Stored]:
        return self._codes_and_scales(sum(parts), inputs, torch.uint8)

    def unpack(self, tensors: Mapping[str, Tensor], parts: Sequence[int], inputs: int) -> Unpacked:
        return Unpacked(tensors[self.codes_name], tensors["weight_scale"], None)

    def flaw(self, kind: str, tensor: Tensor) -> str | None:
        if kind == "weight_scale" and tensor.amax() == 0xFF:
            return "holds a scale that is not a number"
        return None


@dataclass(frozen=True)
class Nvfp4(Float4):
    group_size: int = field(default=NVFP4_GROUP, init=False)
    # The scale of the whole layer. compressed-tensors divides by it, and ModelOpt multiplies.
    global_name: str = "weight_global_scale"
    divides: bool = True

    def stored(self, parts: Sequence[int], inputs: int) -> dict[str, Stored]:
        whole = {self.global_name: Stored((len(parts),), torch.float32)}
        return self._codes_and_scales(sum(parts), inputs, _E4M3) | whole

    def unpack(self, tensors: Mapping[str, Tensor], parts: Sequence[int], inputs: int) -> Unpacked:
        scales = self._for_each_output(tensors[self.global_name], parts)
        groups = tensors["weight_scale"].view(torch.uint8)
        return Unpacked(
            tensors[self.codes_name], groups, None, 1 / scales if self.divides else scales
        )

    def flaw(self, kind: str, tensor: Tensor) -> str | None:
        if kind == self.global_name and self.divides and not tensor.all():
            return "is 0, but the weights are divided by it"
        return super().flaw(kind, tensor)

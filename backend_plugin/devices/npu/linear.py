"""Integer weights in the forms that the vendor's matrix products take."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.integers import EVEN_LEVELS, GROUP_MULTIPLE, IntegerWeight
from backend_plugin.core.log import warn_once
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.devices.npu.base import HALF_PRECISION, VendorOps

LONGEST_AXIS = 65535
_CODES_IN_A_WORD = 8
_INPUTS_AT_ONCE = 1024


@dataclass(frozen=True)
class IntegerMatrix:
    """weight[input, output] = (code + offset) * scale. For experts, each tensor is a stack."""

    codes: Tensor  # int8 [outputs, inputs], or int32 [inputs, outputs / 8] that holds 4-bit codes
    scales: Tensor  # [outputs], or [groups, outputs]
    offsets: Tensor | None  # like `scales`; None if the inputs are rounded to 8 bits too
    group_size: int  # 0 without groups

    @property
    def operand(self) -> Tensor:
        return self.codes.mT if self.codes.dtype == torch.int8 else self.codes


class NpuLinearOps(VendorOps):
    def quantize(self, weight: Tensor, bits: int) -> IntegerWeight:
        """The vendor's ops need evenly spaced levels, and take 8-bit experts only ungrouped."""
        size = GROUP_MULTIPLE if bits == 4 else weight.shape[1]
        if weight.shape[1] % size:
            return super().quantize(weight, bits)
        groups, most = weight.float().unflatten(1, (-1, size)), 2 ** (bits - 1) - 1
        largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
        # In 4 bits the largest weight takes the level -8, which has no positive twin.
        scales = largest / -8 if bits == 4 else largest.abs() / most
        scales = scales.masked_fill(scales == 0, 1).to(weight.dtype).float()
        values = (groups / scales).round().clamp(-most - 1, most).flatten(1).char()
        return IntegerWeight.evenly_spaced(weight.dtype, bits, values, scales[..., 0], None, size)

    def prepare_quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None) -> Any:
        if max(weight.shape) > LONGEST_AXIS:  # as most output heads are
            return super().prepare_quantized_linear(weight, bias)
        if stays_in_floats("a linear layer", self.format_obstacle(weight, "")):
            return super().prepare_quantized_linear(weight, bias)
        assert isinstance(weight, IntegerWeight)
        matrix = self.integer_matrix(weight, weight.rounds_inputs)
        return matrix, bias.float() if bias is not None and matrix.offsets is None else widen(bias)

    def linear(self, x: Tensor, prepared: Any) -> Tensor:
        matrix, bias = prepared
        if not isinstance(matrix, IntegerMatrix):
            return super().linear(x, prepared)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if not len(rows):
            out = rows.new_empty(0, matrix.scales.shape[-1])
        elif matrix.offsets is None:
            codes, row_scales = self.torch_npu.npu_dynamic_quant(rows)
            out = self.torch_npu.npu_quant_matmul(
                codes,
                matrix.operand,
                matrix.scales,
                pertoken_scale=row_scales,
                bias=bias,
                output_dtype=x.dtype,
            )
        else:
            out = self.torch_npu.npu_weight_quant_batchmatmul(
                rows,
                matrix.operand,
                matrix.scales,
                matrix.offsets,
                bias=bias,
                antiquant_group_size=matrix.group_size,
            )
        return out.view(*x.shape[:-1], out.shape[1])

    def weight_rows(self, prepared: Any, indices: Tensor) -> Tensor:
        matrix = prepared[0]
        if not isinstance(matrix, IntegerMatrix):
            return super().weight_rows(prepared, indices)
        if matrix.codes.dtype == torch.int8:
            codes = matrix.codes[indices].unflatten(-1, (len(torch.atleast_2d(matrix.scales)), -1))
            if matrix.offsets is not None:
                codes = codes + torch.atleast_2d(matrix.offsets).T[indices][..., None]
            return (codes * torch.atleast_2d(matrix.scales).T[indices][..., None]).flatten(-2)
        # Only the vendor's product knows how 4-bit codes are packed. That is slow, but no embedding
        # has 4 bits, and a KV connector asks only once.
        inputs, pieces = torch.arange(len(matrix.codes), device=self.device), []
        for some in inputs.split(_INPUTS_AT_ONCE):
            identity = (some[:, None] == inputs).to(matrix.scales.dtype)
            pieces.append(self.linear(identity, (matrix, None)).T[indices])
        return torch.cat(pieces, -1)

    def format_obstacle(self, weight: QuantizedWeight, trial_suffix: str) -> str | None:
        if weight.dtype not in HALF_PRECISION:
            return f"the dtype {weight.dtype}"
        if not isinstance(weight, IntegerWeight) or weight.levels not in (None, EVEN_LEVELS):
            return f"the format {weight.format.encoding.name}"
        outputs, inputs = weight.shape
        is_ragged = inputs > weight.group_size and inputs % weight.group_size
        if (weight.group_scales is not None and is_ragged) or (
            weight.levels and outputs % _CODES_IN_A_WORD
        ):
            return f"a shape of {outputs} by {inputs}"
        kind = "int4" if weight.levels else "w8a8" if weight.rounds_inputs else "int8"
        if kind != "int4" and has_groups(weight):
            kind = "int8_groups"
        return self.failed(kind + trial_suffix)

    def integer_matrix(self, weight: IntegerWeight, round_inputs: bool) -> IntegerMatrix:
        """Inputs are rounded only beside 8-bit weights without groups or zero points."""
        codes, groups, zeros = weight.codes.contiguous(), weight.group_scales, weight.zeros
        if weight.levels:
            levels = (codes.int() + EVEN_LEVELS[0]).T.contiguous()
            codes = self.torch_npu.npu_convert_weight_to_int4pack(levels)
        elif round_inputs and groups is None:
            return IntegerMatrix(codes, weight.scales, None, 0)
        scales = (weight.scales[None] if groups is None else groups.T * weight.scales).contiguous()
        offsets = torch.zeros_like(scales) if zeros is None else -zeros.T.float().contiguous()
        scales, offsets = (table.to(weight.dtype).squeeze(0) for table in (scales, offsets))
        if not weight.levels and scales.dim() == 2:
            # Beside a transposed weight, CANN reads these as transposed, whatever their strides.
            scales, offsets = (table.T.contiguous().T for table in (scales, offsets))
        return IntegerMatrix(codes, scales, offsets, weight.group_size * (scales.dim() == 2))


def has_groups(weight: IntegerWeight) -> bool:
    return weight.group_scales is not None and weight.group_scales.shape[1] > 1


def widen(bias: Tensor | None) -> Tensor | None:
    """Beside bfloat16 inputs, the ops take a bias in float32."""
    return bias.float() if bias is not None and bias.dtype == torch.bfloat16 else bias


def stays_in_floats(subject: str, obstacle: str | None) -> bool:
    if obstacle:
        warn_once(
            f"On Ascend, {subject} is dequantized as it loads, and saves no memory, because of "
            f"{obstacle}."
        )
    return bool(obstacle)

"""The CPU's linear layers and experts. docs/ops.md draws the layouts of their packed weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.integers import GROUP_MULTIPLE, NORMAL_LEVELS, IntegerWeight
from backend_plugin.core.ops import ExpertActivation, Experts, QuantizedExperts
from backend_plugin.core.quantized import Encoding, QuantizedWeight
from backend_plugin.devices.cpu import packing
from backend_plugin.devices.cpu.huge_pages import HugePages
from backend_plugin.devices.cpu.packing import PANEL_OUTPUTS
from backend_plugin.devices.cpu.weight_format import FormatTag, format_argument

# For each encoding, the layout that its kernel reads and the function that produces it.
_PACKERS: dict[Encoding, tuple[FormatTag, Callable[[Any], list[Tensor]]]] = {
    Encoding.INT8: (FormatTag.INT8, packing.pack_integers),
    Encoding.INT6: (FormatTag.INT6, packing.pack_six_bits),
    Encoding.INT4: (FormatTag.INT4, packing.pack_integers),
    Encoding.UINT4: (FormatTag.INT4, packing.pack_superblocks),
    Encoding.FLOAT4: (FormatTag.INT4, packing.pack_float4),
    Encoding.FLOAT8: (FormatTag.FLOAT8, packing.pack_float8),
}

# These follow csrc/compact/layout.h: kUnitInputs, kUnitsPerWord, and CompactHeader in int64s.
_UNIT_INPUTS, _UNITS_PER_WORD, _HEADER_WORDS = 8, 64, 6
# A compact matrix takes 75% of the plain size if no unit is wide, and 82% if about a quarter are.
# Beyond that, the mispredicted branches to wide units cost more time than the bytes save.
_WORTHWHILE_SHARE = 0.82


@dataclass(frozen=True, slots=True)
class PackedWeight:
    panels: Tensor  # in one of the shapes that csrc/linear/multiply.h lists
    bias: Tensor | None
    outputs: int
    inputs: int
    dtype: torch.dtype
    format: Tensor  # from `format_argument`


@dataclass(frozen=True, slots=True)
class PackedExperts:
    up: PackedWeight
    down: PackedWeight
    activation: ExpertActivation


class CpuLinearOps:
    """Takes precedence over `ReferenceOps`, whose `prepare_integer_*` ops end up here."""

    compacts = False  # whether bfloat16 weights are packed into 12 bits

    def __init__(self, library: Any) -> None:
        self._pages = HugePages()
        self._pack_weight = library.pack_weight.default
        self._survey_weight = library.survey_weight.default
        self._compact_weight = library.compact_weight.default
        self._quantize_weight = library.quantize_weight.default
        self._linear = library.linear.default
        self._weight_rows = library.weight_rows.default
        self._head_linear = library.head_linear.default
        self._mix_experts = library.mix_experts.default

    def prepare_linear(self, weight: Tensor, bias: Tensor | None) -> PackedWeight:
        return self._pack(weight[None], bias)

    def quantize(self, weight: Tensor, bits: int) -> IntegerWeight:
        weight, (outputs, inputs) = weight.detach().contiguous(), weight.shape
        codes = torch.empty(outputs, inputs, dtype=torch.int8)
        scales = torch.empty(outputs, dtype=torch.float32)
        group_scales = codes.new_empty(outputs, -(-inputs // GROUP_MULTIPLE))
        levels = NORMAL_LEVELS if bits == 4 else None
        self._quantize_weight(
            codes, scales, group_scales, weight, codes.new_tensor(levels) if levels else None
        )
        return IntegerWeight(weight.dtype, codes, scales, levels, group_scales=group_scales)

    def prepare_quantized_linear(
        self, weight: QuantizedWeight, bias: Tensor | None
    ) -> PackedWeight:
        return self._pack_quantized([weight], 1, bias)

    def linear(self, x: Tensor, prepared: PackedWeight) -> Tensor:
        out = x.new_empty(*x.shape[:-1], prepared.outputs)
        self._linear(out, x, prepared.panels, prepared.bias, prepared.inputs, prepared.format)
        return out

    def weight_rows(self, prepared: PackedWeight, indices: Tensor) -> Tensor:
        out = prepared.panels.new_empty(*indices.shape, prepared.inputs, dtype=prepared.dtype)
        self._weight_rows(
            out, prepared.panels, indices.long().ravel(), prepared.outputs, prepared.format
        )
        return out

    def prepare_head_linear(self, weight: Tensor) -> PackedWeight:
        return self._pack(weight, None)

    def head_linear(self, x: Tensor, prepared: PackedWeight) -> Tensor:
        out = x.new_empty(*x.shape[:-1], prepared.outputs)
        self._head_linear(out, x, prepared.panels, prepared.inputs, prepared.format)
        return out

    def prepare_experts(self, experts: Experts) -> PackedExperts:
        up, down = (
            self._pack(experts.up, experts.up_bias),
            self._pack(experts.down, experts.down_bias),
        )
        return PackedExperts(up, down, experts.activation)

    def prepare_quantized_experts(self, experts: QuantizedExperts) -> PackedExperts:
        up = self._pack_quantized(experts.up, experts.count, experts.up_bias)
        down = self._pack_quantized(experts.down, experts.count, experts.down_bias)
        return PackedExperts(up, down, experts.activation)

    def mix_experts(
        self, x: Tensor, prepared: PackedExperts, chosen: Tensor, weights: Tensor
    ) -> Tensor:
        out, up, down = x.new_empty(x.shape), prepared.up, prepared.down
        self._mix_experts(
            out,
            x,
            up.panels,
            down.panels,
            up.bias,
            down.bias,
            chosen.contiguous(),
            weights.contiguous(),
            up.inputs,
            down.inputs,
            prepared.activation.value,
            up.format,
            down.format,
        )
        return out

    def _pack(self, weight: Tensor, bias: Tensor | None) -> PackedWeight:
        weight = weight.detach() if weight.stride(2) == 1 else weight.detach().contiguous()
        matrices, outputs, inputs = weight.shape
        tag, panels = FormatTag.COMPACT, self._pack_compactly(weight) if self.compacts else None
        if panels is None:
            shape = (matrices, -(-outputs // PANEL_OUTPUTS), inputs + inputs % 2, PANEL_OUTPUTS)
            tag, panels = FormatTag.PLAIN, self._pages.empty(shape, weight.dtype)
            self._pack_weight(panels, weight)
        return PackedWeight(
            panels, _plain(bias), outputs, inputs, weight.dtype, format_argument(tag)
        )

    def _pack_compactly(self, weight: Tensor) -> Tensor | None:
        """Pack bfloat16 into 12 bits, or return None if that is impossible or saves too little."""
        matrices, outputs, inputs = weight.shape
        if weight.dtype != torch.bfloat16 or inputs % _UNIT_INPUTS or not weight.numel():
            return None
        panel_words = 1 + -(-inputs // (_UNITS_PER_WORD * _UNIT_INPUTS))
        words = _HEADER_WORDS + -(-outputs // PANEL_OUTPUTS) * panel_words
        index = torch.empty(matrices, words, dtype=torch.int64)
        self._survey_weight(index, weight)
        # Each header starts with its matrix's size in bytes. All get the room of the largest.
        size = int(index[:, 0].max())
        if size > _WORTHWHILE_SHARE * weight[0].nbytes:
            return None
        packed = self._pages.empty((matrices, size), torch.int8)
        packed[:, : index[0].nbytes] = index.view(torch.int8)
        self._compact_weight(packed, weight)
        return packed

    def _pack_quantized(
        self, weights: Iterable[QuantizedWeight], count: int, bias: Tensor | None
    ) -> PackedWeight:
        """Pack `count` matrices into one tensor. They are taken one by one, to save memory."""
        for index, weight in zip(range(count), weights, strict=True):
            tag, panel_parts = _PACKERS[weight.format.encoding]
            parts = panel_parts(weight)
            if index == 0:
                first = weight.format, weight.shape
                shape = (count, len(parts[0]), sum(part.shape[1] for part in parts))
                panels = self._pages.empty(shape, torch.int8)
            elif (found := (weight.format, weight.shape)) != first:
                raise ValueError(f"Expert {index} is {found}, but expert 0 is {first}.")
            torch.cat(parts, 1, out=panels[index])
        outputs, inputs = weight.shape
        return PackedWeight(
            panels, _plain(bias), outputs, inputs, weight.dtype, format_argument(tag, weight.format)
        )


def _plain(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.detach().contiguous()

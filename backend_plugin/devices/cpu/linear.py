"""The CPU's linear layers and experts. csrc/linear/problem.h describes a packed weight."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.integers import GROUP_MULTIPLE, NORMAL_LEVELS, IntegerWeight
from backend_plugin.core.ops import ExpertActivation, Experts
from backend_plugin.devices.cpu.huge_pages import HugePages
from backend_plugin.devices.cpu.integer_packing import PANEL_OUTPUTS, format_of, panel_parts

_UNIT_INPUTS, _HEADER_WORDS = 8, 6
# Of the plain size. Beyond it, the branches to wide units cost more than the bytes save.
_WORTHWHILE_SHARE = 0.82


@dataclass(frozen=True, slots=True)
class PackedWeight:
    panels: Tensor  # in one of the shapes that csrc/linear/multiply.h lists
    bias: Tensor | None
    outputs: int
    inputs: int
    dtype: torch.dtype
    format: Tensor | None = None  # of integers


@dataclass(frozen=True, slots=True)
class PackedExperts:
    up: PackedWeight
    down: PackedWeight
    activation: ExpertActivation


class CpuLinearOps:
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
        steps = codes.new_empty(outputs, -(-inputs // GROUP_MULTIPLE))
        levels = NORMAL_LEVELS if bits == 4 else None
        self._quantize_weight(
            codes, scales, steps, weight, codes.new_tensor(levels) if levels else None
        )
        return IntegerWeight(weight.dtype, codes, scales, levels, group_scales=steps)

    def prepare_integer_linear(self, weight: IntegerWeight, bias: Tensor | None) -> PackedWeight:
        return self._pack_integers([weight], 1, bias)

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
        self._head_linear(out, x, prepared.panels, prepared.inputs)
        return out

    def prepare_experts(self, experts: Experts) -> PackedExperts:
        up, down = (
            self._pack(experts.up, experts.up_bias),
            self._pack(experts.down, experts.down_bias),
        )
        return PackedExperts(up, down, experts.activation)

    def prepare_integer_experts(self, experts: Experts, bits: int) -> PackedExperts:
        up, down = (
            self._pack_integers((self.quantize(each, bits) for each in stack), len(stack), bias)
            for stack, bias in ((experts.up, experts.up_bias), (experts.down, experts.down_bias))
        )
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
        )
        return out

    def _pack(self, weight: Tensor, bias: Tensor | None) -> PackedWeight:
        weight = weight.detach() if weight.stride(2) == 1 else weight.detach().contiguous()
        matrices, outputs, inputs = weight.shape
        panels = self._pack_compactly(weight) if self.compacts else None
        if panels is None:
            shape = (matrices, -(-outputs // PANEL_OUTPUTS), inputs + inputs % 2, PANEL_OUTPUTS)
            panels = self._pages.empty(shape, weight.dtype)
            self._pack_weight(panels, weight)
        return PackedWeight(panels, _plain(bias), outputs, inputs, weight.dtype)

    def _pack_compactly(self, weight: Tensor) -> Tensor | None:
        """As csrc/compact/layout.h describes, unless that would save too little."""
        matrices, outputs, inputs = weight.shape
        if weight.dtype != torch.bfloat16 or inputs % _UNIT_INPUTS or not weight.numel():
            return None
        panel_words = 1 + -(-inputs // (64 * _UNIT_INPUTS))
        words = _HEADER_WORDS + -(-outputs // PANEL_OUTPUTS) * panel_words
        index = torch.empty(matrices, words, dtype=torch.int64)
        self._survey_weight(index, weight)
        size = int(index[:, 0].max())
        if size > _WORTHWHILE_SHARE * weight[0].nbytes:
            return None
        packed = self._pages.empty((matrices, size), torch.int8)
        packed[:, : index[0].nbytes] = index.view(torch.int8)
        self._compact_weight(packed, weight)
        return packed

    def _pack_integers(
        self, weights: Iterable[IntegerWeight], count: int, bias: Tensor | None
    ) -> PackedWeight:
        """The weights are alike in shape and format, and only one need exist at a time."""
        for index, weight in enumerate(weights):
            parts = panel_parts(weight)
            if index == 0:
                shape = (count, len(parts[0]), sum(part.shape[1] for part in parts))
                panels = self._pages.empty(shape, torch.int8)
            torch.cat(parts, 1, out=panels[index])
        outputs, inputs = weight.codes.shape
        return PackedWeight(panels, _plain(bias), outputs, inputs, weight.dtype, format_of(weight))


def _plain(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.detach().contiguous()

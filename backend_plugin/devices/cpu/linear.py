"""The CPU's linear layers and experts. csrc/linear/problem.h describes a packed weight."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from backend_plugin.core.ops import ExpertActivation, Experts
from backend_plugin.devices.cpu.huge_pages import HugePages

_PANEL_OUTPUTS = 16


@dataclass(frozen=True, slots=True)
class PackedWeight:
    panels: Tensor  # [matrices, panels, inputs rounded up to a pair, 16]
    bias: Tensor | None
    outputs: int
    inputs: int


@dataclass(frozen=True, slots=True)
class PackedExperts:
    up: PackedWeight
    down: PackedWeight
    activation: ExpertActivation


class CpuLinearOps:
    def __init__(self, library: Any) -> None:
        self._pages = HugePages()
        self._pack_weight = library.pack_weight.default
        self._linear = library.linear.default
        self._weight_rows = library.weight_rows.default
        self._head_linear = library.head_linear.default
        self._mix_experts = library.mix_experts.default

    def prepare_linear(self, weight: Tensor, bias: Tensor | None) -> PackedWeight:
        return self._pack(weight[None], bias)

    def linear(self, x: Tensor, prepared: PackedWeight) -> Tensor:
        out = x.new_empty(*x.shape[:-1], prepared.outputs)
        self._linear(out, x, prepared.panels, prepared.bias, prepared.inputs)
        return out

    def weight_rows(self, prepared: PackedWeight, indices: Tensor) -> Tensor:
        out = prepared.panels.new_empty(*indices.shape, prepared.inputs)
        self._weight_rows(out, prepared.panels, indices.long().ravel(), prepared.outputs)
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
        )
        return out

    def _pack(self, weight: Tensor, bias: Tensor | None) -> PackedWeight:
        weight, (matrices, outputs, inputs) = weight.detach(), weight.shape
        shape = (matrices, -(-outputs // _PANEL_OUTPUTS), inputs + inputs % 2, _PANEL_OUTPUTS)
        panels = self._pages.empty(shape, weight.dtype)
        self._pack_weight(panels, weight if weight.stride(2) == 1 else weight.contiguous())
        bias = None if bias is None else bias.detach().contiguous()
        return PackedWeight(panels, bias, outputs, inputs)

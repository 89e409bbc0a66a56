"""Mixtures of experts, on `mixture_of_experts` where it computes what the model needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.ops import ExpertActivation, Experts, QuantizedExperts
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.devices.hpu.fallback import note_dequantized, note_fallback
from backend_plugin.devices.hpu.linear import LinearOps
from backend_plugin.devices.hpu.weights import FourBitMatrix, GroupedFloat8Matrix, joined, moved
from backend_plugin.devices.reference.linear import activate_experts

# Bounds the activations of a layer with hundreds of experts, in plain torch.
_EXPERTS_AT_ONCE = 8
_ACTIVATIONS = {ExpertActivation.SILU: "silu", ExpertActivation.GELU: "gelu"}

# One projection of every expert: a matrix of floats for each, or all in one quantized matrix.
_Projection = Sequence[Tensor] | FourBitMatrix | GroupedFloat8Matrix


@dataclass(frozen=True)
class _FusedExperts:
    count: int
    up: _Projection
    down: _Projection
    activation: str


class ExpertOps(LinearOps):
    def prepare_experts(self, experts: Experts) -> Any:
        if activation := self._fused_activation(experts, experts.up.dtype):
            return _FusedExperts(
                len(experts.up), experts.up.unbind(), experts.down.unbind(), activation
            )
        return experts

    def prepare_quantized_experts(self, experts: QuantizedExperts) -> Any:
        ups = [moved(weight, "cpu") for weight in experts.up]
        downs = (moved(weight, "cpu") for weight in experts.down)
        if activation := self._fused_activation(experts, ups[0].dtype):
            return _FusedExperts(experts.count, self._pack(ups), self._pack(downs), activation)
        note_dequantized("quantized experts that mixture_of_experts cannot compute")
        up, down = (torch.stack([x.dense() for x in own]).to(self.device) for own in (ups, downs))
        return Experts(up, down, experts.up_bias, experts.down_bias, experts.activation)

    def mix_experts(self, x: Tensor, prepared: Any, chosen: Tensor, weights: Tensor) -> Tensor:
        if not isinstance(prepared, _FusedExperts):
            return _mix_all_experts(x, prepared, chosen, weights)
        # The op takes either orientation, but one for both projections. 4 bits widen transposed.
        both = (prepared.up, prepared.down)
        inputs_first = all(isinstance(projection, FourBitMatrix) for projection in both)
        up, down = (self._matrices(one, prepared.count, inputs_first) for one in both)
        return self.bridge.mix_experts(
            x, chosen, weights.to(x.dtype), up, down, prepared.activation, inputs_first
        )

    def _fused_activation(
        self, experts: Experts | QuantizedExperts, dtype: torch.dtype
    ) -> str | None:
        """The op's name for the activation. If the op cannot serve, this warns and returns None."""
        name = _ACTIVATIONS.get(experts.activation)
        # The two GELUs differ by less than 0.0005, which bfloat16's own rounding outweighs.
        if experts.activation is ExpertActivation.GELU_TANH and dtype == torch.bfloat16:
            name = "gelu"
        if name is None:
            case = f"a layer of experts with the activation {experts.activation.name}"
        elif experts.up_bias is not None or experts.down_bias is not None:
            case = "a layer of experts with biases"
        elif name not in self.support.expert_activations:
            case = f"a layer of experts with {name} (the op failed its trial)"
        else:
            return name
        note_fallback("mixture_of_experts", case)
        return None

    def _pack(self, weights: Iterable[QuantizedWeight]) -> _Projection:
        packed: list[Any] = [self.pack_for_widening(weight) for weight in weights]
        if isinstance(packed[0], Tensor):
            return [matrix.to(self.device) for matrix in packed]
        return moved(joined(packed), self.device)

    def _matrices(
        self, projection: _Projection, count: int, inputs_first: bool
    ) -> Sequence[Tensor]:
        if not isinstance(projection, FourBitMatrix | GroupedFloat8Matrix):
            return projection
        floats = projection.widen(self.bridge).unflatten(0, (count, -1))
        if isinstance(projection, FourBitMatrix) and not inputs_first:
            floats = floats.mT
        return floats.contiguous().unbind()


def _mix_all_experts(x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
    """Every expert computes every token, as gathering its own would give varying shapes."""
    ids = torch.arange(len(experts.up), device=x.device)
    shares = ((ids[:, None, None] == chosen) * weights).sum(2, keepdim=True)
    total = torch.zeros_like(x, dtype=torch.float32)
    for first in range(0, len(ids), _EXPERTS_AT_ONCE):
        some = slice(first, first + _EXPERTS_AT_ONCE)
        inner = _project(x, experts.up, experts.up_bias, some).float()
        inner = activate_experts(inner.flatten(0, 1), experts.activation)
        inner = inner.unflatten(0, (-1, len(x)))
        out = _project(inner.to(x.dtype), experts.down, experts.down_bias, some)
        total = total + (out * shares[some]).masked_fill(shares[some] == 0, 0).sum(0)
    return total.to(x.dtype)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, experts: slice) -> Tensor:
    out = x @ weight[experts].mT
    return out if bias is None else out + bias[experts, None]

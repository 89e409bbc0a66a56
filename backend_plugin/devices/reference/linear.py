"""The definition of linear layers and experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.ops import Activation, ExpertActivation, Experts
from backend_plugin.devices.reference.elementwise import ElementwiseOps

_CLAMP = 7.0


class LinearOps:
    def prepare_linear(self, weight: Tensor, bias: Tensor | None) -> Any:
        return weight, bias

    def linear(self, x: Tensor, prepared: Any) -> Tensor:
        return functional.linear(x, *prepared)

    def weight_rows(self, prepared: Any, indices: Tensor) -> Tensor:
        return functional.embedding(indices, prepared[0])

    def prepare_head_linear(self, weight: Tensor) -> Any:
        return weight.contiguous()

    def head_linear(self, x: Tensor, prepared: Any) -> Tensor:
        return torch.einsum("thi,hoi->tho", x, prepared).contiguous()

    def prepare_experts(self, experts: Experts) -> Any:
        return experts

    def mix_experts(self, x: Tensor, prepared: Any, chosen: Tensor, weights: Tensor) -> Tensor:
        experts: Experts = prepared
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, choices = (chosen == expert).nonzero(as_tuple=True)
            up_bias, down_bias = (
                None if bias is None else bias[expert]
                for bias in (experts.up_bias, experts.down_bias)
            )
            inner = functional.linear(x[tokens], experts.up[expert], up_bias).float()
            inner = activate_experts(inner, experts.activation).to(x.dtype)
            out = functional.linear(inner, experts.down[expert], down_bias)
            total.index_add_(0, tokens, out * weights[tokens, choices, None])
        return total.to(x.dtype)


def activate_experts(x: Tensor, activation: ExpertActivation) -> Tensor:
    if activation is ExpertActivation.RELU_SQUARED:
        return x.relu().square()
    if activation is ExpertActivation.GPT_OSS:
        gate, up = x[:, 0::2].clamp(max=_CLAMP), x[:, 1::2].clamp(-_CLAMP, _CLAMP)
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    if activation is ExpertActivation.CLAMPED_SILU:
        gate, up = x.chunk(2, 1)
        return functional.silu(gate).clamp(max=_CLAMP) * up.clamp(-_CLAMP, _CLAMP)
    return ElementwiseOps().gated_activation(x, Activation(activation))

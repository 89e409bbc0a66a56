"""The definition of norms, rotary embeddings and activations."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.ops import Activation, Gating

_ACTIVATIONS = {
    Activation.SILU: partial(functional.silu),
    Activation.GELU: partial(functional.gelu),
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}


class ElementwiseOps:
    def layer_norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        residual: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> Tensor:
        wide = (x if residual is None else residual.add_(x)).float()
        normal = wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return (normal if weight is None else normal * (weight.float() + weight_offset)).to(x.dtype)

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gating: Gating
    ) -> Tensor:
        factor = gate.float().sigmoid()
        factor = factor if gating is Gating.SIGMOID_AFTER else factor * gate
        wide = x * factor if gating is Gating.SILU_BEFORE else x.float()
        normal = ElementwiseOps.rms_norm(self, wide, weight, epsilon)
        return (normal if gating is Gating.SILU_BEFORE else normal * factor).to(x.dtype)

    def rotary_embedding(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin: Tensor,
        head_size: int,
        neox_style: bool,
    ) -> None:
        size = cos_sin.shape[1]
        cos, sin = cos_sin[positions, None].float().chunk(2, -1)
        if neox_style:
            first, second = slice(0, size // 2), slice(size // 2, size)
        else:
            first, second = slice(0, size, 2), slice(1, size, 2)
        for tensor in (query,) if key is None else (query, key):
            heads = tensor if tensor.dim() == 3 else tensor.unflatten(1, (-1, head_size))
            x, y = heads[..., first].float(), heads[..., second].float()
            heads[..., first], heads[..., second] = x * cos - y * sin, y * cos + x * sin

    def multi_axis_rotary_embedding(
        self,
        positions: Tensor,
        axes: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin: Tensor,
        head_size: int,
        neox_style: bool,
    ) -> None:
        own_table = cos_sin.gather(0, positions.T[:, axes.repeat(2)])
        rows = torch.arange(len(own_table), device=positions.device)
        self.rotary_embedding(rows, query, key, own_table, head_size, neox_style)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        return (_ACTIVATIONS[activation](gate) * up).to(x.dtype)

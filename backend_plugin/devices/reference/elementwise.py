"""The definition of norms, rotary embeddings and activations."""

from functools import partial

from torch import Tensor
from torch.nn import functional

from backend_plugin.core.ops import Activation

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

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        return (_ACTIVATIONS[activation](gate) * up).to(x.dtype)

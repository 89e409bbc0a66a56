"""Norms, rotary embeddings and SwiGLU on torch_npu."""

from torch import Tensor

from backend_plugin.core.ops import Activation
from backend_plugin.devices.npu.base import VendorOps, takes_plain_path

_ROTARY_ALIGNMENT_BYTES = 64


class NpuElementwiseOps(VendorOps):
    """The vendor's ops refuse empty tensors, for which plain torch has nothing to do."""

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        residual: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> Tensor:
        if x.numel() == 0:
            return super().rms_norm(x, weight, epsilon, residual, weight_offset)
        if weight_offset and weight is not None:
            # In 16 bits, 1 + weight would lose most of a small weight's digits.
            total = x if residual is None else residual.add_(x)
            gamma = weight.float() + weight_offset
            return self.torch_npu.npu_rms_norm(total.float(), gamma, epsilon)[0].to(x.dtype)
        gamma = x.new_ones(x.shape[-1]) if weight is None else weight
        if residual is None:
            return self.torch_npu.npu_rms_norm(x, gamma, epsilon)[0]
        out, _, total = self.torch_npu.npu_add_rms_norm(x, residual, gamma, epsilon)
        residual.copy_(total)
        return out

    def rotary_embedding(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin: Tensor,
        head_size: int,
        neox_style: bool,
    ) -> None:
        size, multiple = cos_sin.shape[1], _ROTARY_ALIGNMENT_BYTES // query.itemsize
        obstacle = None
        if head_size % multiple or size % multiple:
            obstacle = f"rotating {size} of a head's {head_size} channels"
        elif key is None:
            obstacle = "a layer without keys"
        if takes_plain_path("RoPE", obstacle) or key is None or query.numel() == 0:
            super().rotary_embedding(positions, query, key, cos_sin, head_size, neox_style)
            return
        rotated = self.torch_npu.npu_mrope(
            positions,
            query.flatten(1),
            key.flatten(1),
            cos_sin,
            head_size,
            mrope_section=[0, 0, 0],
            rotary_mode="half" if neox_style else "interleaved",
        )
        for tensor, result in zip((query, key), rotated, strict=True):
            tensor.copy_(result.reshape(tensor.shape))

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        obstacle = None if activation is Activation.SILU else f"a {activation.name} gate"
        if takes_plain_path("the gated activation", obstacle) or x.numel() == 0:
            return super().gated_activation(x, activation)
        return self.torch_npu.npu_swiglu(x.contiguous())

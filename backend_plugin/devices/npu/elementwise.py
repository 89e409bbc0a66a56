"""Norms, rotary embeddings and SwiGLU on torch_npu."""

from torch import Tensor
from torch.nn import functional

from backend_plugin.core.ops import Activation, Gating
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
        is_gemma = weight is not None and weight_offset != 0
        obstacle = self.failed("gemma_norm" if is_gemma else "rms_norm")
        if is_gemma and weight_offset != 1:
            obstacle = f"a weight offset of {weight_offset}"
        if takes_plain_path("RMSNorm", obstacle) or x.numel() == 0:
            return super().rms_norm(x, weight, epsilon, residual, weight_offset)
        if is_gemma:
            total = x if residual is None else residual.add_(x)
            return self.torch_npu.npu_gemma_rms_norm(total.contiguous(), weight, epsilon)[0]
        gamma = x.new_ones(x.shape[-1]) if weight is None else weight
        if residual is None:
            return self.torch_npu.npu_rms_norm(x, gamma, epsilon)[0]
        out, _, total = self.torch_npu.npu_add_rms_norm(x, residual, gamma, epsilon)
        residual.copy_(total)
        return out

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gating: Gating
    ) -> Tensor:
        if gating is not Gating.SILU_AFTER or len(weight) > 1:
            return super().gated_rms_norm(x, gate, weight, epsilon, gating)
        return self.rms_norm(x, weight[0], epsilon) * functional.silu(gate)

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
        obstacle = self.failed("rope")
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
            rotary_mode="half" if neox_style else "interleave",
        )
        for tensor, result in zip((query, key), rotated, strict=True):
            tensor.copy_(result.reshape(tensor.shape))

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        if activation is not Activation.SILU:
            # The vendor's op for GELU takes only rows of up to 1,024 elements.
            gate, up = x.chunk(2, -1)
            form = "tanh" if activation is Activation.GELU_TANH else "none"
            return functional.gelu(gate, approximate=form) * up
        if takes_plain_path("SwiGLU", self.failed("swiglu")) or x.numel() == 0:
            return super().gated_activation(x, activation)
        return self.torch_npu.npu_swiglu(x.contiguous())

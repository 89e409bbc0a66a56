"""Norms, rotary embeddings and activations."""

import torch
from torch.nn import functional

from tests.npu.pretend_cann.kernels.limits import (
    FLOATS,
    HALF,
    require,
    require_contiguous,
    require_dtype,
)


class ElementwiseKernels:
    def npu_rms_norm(self, x, gamma, epsilon=1e-6):
        require_dtype(FLOATS, x, gamma)
        require(gamma.shape == x.shape[-1:], "a weight as long as the last axis")
        scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return (x.float() * scale * gamma.float()).to(x.dtype), scale

    def npu_add_rms_norm(self, x1, x2, gamma, epsilon=1e-6):
        require(x1.numel() and x1.shape == x2.shape and x1.dtype == x2.dtype, "equal, full inputs")
        return *self.npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2

    def npu_gemma_rms_norm(self, x, gamma, epsilon=1e-6):
        require_contiguous(x)
        require_dtype(FLOATS, x, gamma)
        require(x.numel(), "an input that is not empty")
        return self.npu_rms_norm(x.float(), 1 + gamma.float(), epsilon)

    def npu_clipped_swiglu(self, x, *, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
        require_contiguous(x)
        require(x.dim() > 1 and x.shape[-1] % 2 == 0, "rows of pairs")
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        a, b = a.float().clamp(max=limit), b.float().clamp(-limit, limit)
        return a * (alpha * a).sigmoid() * (b + bias)

    def npu_swiglu(self, x, dim=-1):
        require_contiguous(x)
        require(x.numel() and x.shape[dim] % 2 == 0, "two halves that are not empty")
        gate, up = x.float().chunk(2, dim)
        return (functional.silu(gate) * up).to(x.dtype)

    def npu_mrope(
        self, positions, query, key, table, head_size, *, mrope_section=None, rotary_mode="half"
    ):
        require_dtype(FLOATS, query, key, table)
        require(positions.dim() == 1 and query.dim() == key.dim() == 2, "flat heads")
        require(mrope_section in (None, [0, 0, 0]), "no sections for plain RoPE")
        size, multiple = table.shape[1], 32 if query.dtype in HALF else 16
        require(size <= head_size and not size % multiple and not head_size % multiple, "alignment")
        cos, sin = table[positions].float()[:, None].chunk(2, -1)

        def rotate(x):
            heads = x.float().unflatten(1, (-1, head_size))
            axis, shape = (-2, (2, -1)) if rotary_mode == "half" else (-1, (-1, 2))
            a, b = heads[..., :size].unflatten(-1, shape).unbind(axis)
            turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
            return torch.cat([turned, heads[..., size:]], -1).flatten(1).to(x.dtype)

        return rotate(query), rotate(key)

"""The definition of linear layers and experts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.integers import GROUP_MULTIPLE, NORMAL_LEVELS, IntegerWeight
from backend_plugin.core.ops import Activation, ExpertActivation, Experts
from backend_plugin.devices.reference.elementwise import ElementwiseOps

_CLAMP = 7.0


class LinearOps:
    def prepare_linear(self, weight: Tensor, bias: Tensor | None) -> Any:
        return weight, bias

    def quantize(self, weight: Tensor, bits: int) -> IntegerWeight:
        """A block's largest weight sets its scale. A device may search for a better one."""
        x, levels = weight.float(), NORMAL_LEVELS if bits == 4 else None
        scales = (x.abs().amax(1) / 127**2).clamp(min=torch.finfo(torch.float32).tiny)
        blocks = functional.pad(x / scales[:, None], (0, -x.shape[1] % GROUP_MULTIPLE))
        blocks = blocks.unflatten(1, (-1, GROUP_MULTIPLE))
        largest = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
        if levels is None:
            steps = (largest.abs() / 127).ceil().clamp(1, 127)
            codes = (blocks / steps).round()
        else:
            steps, table = (
                (largest.abs() / 127).round().clamp(min=1).copysign(-largest),
                x.new_tensor(levels),
            )
            codes = torch.bucketize(blocks / steps, (table[1:] + table[:-1]) / 2)
        codes, steps = codes.flatten(1)[:, : x.shape[1]].char(), steps[..., 0].char()
        return IntegerWeight(weight.dtype, codes, scales, levels, group_scales=steps)

    def prepare_integer_linear(self, weight: IntegerWeight, bias: Tensor | None) -> Any:
        return self.prepare_linear(weight.dense(), bias)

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

    def prepare_integer_experts(self, experts: Experts, bits: int) -> Any:
        up, down = (
            torch.stack([self.quantize(matrix, bits).dense() for matrix in matrices])
            for matrices in (experts.up, experts.down)
        )
        return self.prepare_experts(replace(experts, up=up, down=down))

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

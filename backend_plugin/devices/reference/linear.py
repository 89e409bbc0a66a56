"""The definition of linear layers and experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.integers import GROUP_MULTIPLE, NORMAL_LEVELS, IntegerWeight
from backend_plugin.core.ops import Activation, ExpertActivation, Experts, QuantizedExperts
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.devices.reference.elementwise import ElementwiseOps

# The models that use the clamped activations, such as gpt-oss, fix their limit at this value.
_CLAMP = 7.0


class LinearOps:
    def prepare_linear(self, weight: Tensor, bias: Tensor | None) -> Any:
        return weight, bias

    def quantize(self, weight: Tensor, bits: int) -> IntegerWeight:
        """Each group's largest weight sets its scale. A device may search for a better one."""
        x, levels = weight.float(), NORMAL_LEVELS if bits == 4 else None
        # The row's largest weight gets the largest group scale, 127, times the largest level.
        reach = -levels[0] if levels else 127
        scales = (x.abs().amax(1) / (127 * reach)).clamp(min=torch.finfo(torch.float32).tiny)
        blocks = functional.pad(x / scales[:, None], (0, -x.shape[1] % GROUP_MULTIPLE))
        blocks = blocks.unflatten(1, (-1, GROUP_MULTIPLE))
        largest = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
        if levels is None:
            group_scales = (largest.abs() / reach).ceil().clamp(1, 127)
            codes = (blocks / group_scales).round()
        else:
            group_scales, table = (
                (largest.abs() / reach).round().clamp(min=1).copysign(-largest),
                x.new_tensor(levels),
            )
            codes = torch.bucketize(blocks / group_scales, (table[1:] + table[:-1]) / 2)
        codes, group_scales = codes.flatten(1)[:, : x.shape[1]].char(), group_scales[..., 0].char()
        return IntegerWeight(weight.dtype, codes, scales, levels, group_scales=group_scales)

    def prepare_integer_linear(self, weight: IntegerWeight, bias: Tensor | None) -> Any:
        return self.prepare_quantized_linear(weight, bias)

    def prepare_quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None) -> Any:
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
            (self.quantize(matrix, bits) for matrix in matrices)
            for matrices in (experts.up, experts.down)
        )
        return self.prepare_quantized_experts(
            QuantizedExperts(
                len(experts.up), up, down, experts.up_bias, experts.down_bias, experts.activation
            )
        )

    def prepare_quantized_experts(self, experts: QuantizedExperts) -> Any:
        up, down = (
            torch.stack([weight.dense() for weight in weights])
            for weights in (experts.up, experts.down)
        )
        return self.prepare_experts(
            Experts(up, down, experts.up_bias, experts.down_bias, experts.activation)
        )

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

    def mix_expert_share(
        self, x: Tensor, prepared: Any, chosen: Tensor, weights: Tensor, share: range, total: int
    ) -> Tensor:
        is_foreign = (chosen < share.start) | (chosen >= share.stop)
        own = (chosen - share.start).masked_fill(is_foreign, 0)
        return self.mix_experts(x, prepared, own, weights.masked_fill(is_foreign, 0))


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

"""Adds adapters to the model's linear layers.

vLLM would replace each layer with a wrapper of its own, which keeps unpacked factors for Triton's
kernels. Here the layer stays, and only its `quant_method` is wrapped. The adapter's product is then
added whatever the format of the weight, and before the layer's own code reduces it across ranks.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.linear import LinearBase

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.low_rank import Factors, LowRankShape
from backend_plugin.core.ops import Ops
from backend_plugin.host.layers.linear import PreparedMethod, has_plain_forward

# The side input that holds each token's slot. A pass without it is the base model's.
SLOTS = "adapter_slots"


def can_take_adapters(layer: LinearBase) -> bool:
    """Whether the weight is with the device, so that every use of it goes through the method."""
    return isinstance(layer.quant_method, PreparedMethod) and has_plain_forward(layer)


class AdaptedMethod(PreparedMethod):
    def __init__(self, ops: Ops, base: PreparedMethod, table: Any) -> None:
        self._ops, self._base, self._table = ops, base, table

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._base.apply(layer, x, bias)
        if (slots := get_forward_context().additional_kwargs.get(SLOTS)) is None:
            return out
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) != len(slots):  # the warm-up pass finds this
            raise UnsupportedError(
                f"LoRA on {layer.prefix}, whose input does not have one row for each token",
                "Leave it out with --lora-target-modules.",
            )
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        self._ops.add_low_rank(out.view(len(rows), -1), rows, self._table, slots)
        return out

    def embedding(self, layer: nn.Module, input_: Tensor) -> Tensor:
        """Rows of the base model's weight, by which the KV connector tells models apart."""
        return self._base.embedding(layer, input_)


class LayerSlots(BaseLayerWithLoRA):
    """One layer's slots, as vLLM's manager fills them. This module is no part of the model."""

    def __init__(self, layer: LinearBase, shape: LowRankShape, ops: Ops) -> None:
        super().__init__()
        self._ops, self._parts = ops, len(shape.part_outputs)
        self._table = ops.create_low_rank(shape)
        layer.quant_method = AdaptedMethod(ops, layer.quant_method, self._table)

    def reset_lora(self, index: int) -> None:
        self._ops.set_low_rank(self._table, index, [None] * self._parts)

    def set_lora(
        self, index: int, lora_a: Sequence[Tensor | None], lora_b: Sequence[Tensor | None]
    ) -> None:
        pairs = zip(lora_a, lora_b, strict=True)
        parts = [None if a is None or b is None else Factors(a, b) for a, b in pairs]
        self._ops.set_low_rank(self._table, index, parts)

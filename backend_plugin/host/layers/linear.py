"""Hands linear layers and the output head to the device, which keeps the only copy of a weight."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from backend_plugin.core.ops import Ops


class PreparedMethod(UnquantizedLinearMethod):
    """Takes the place of a layer's `quant_method`, so vLLM still shards and reduces around it."""

    def __init__(self, ops: Ops, weight: Tensor, bias: Tensor | None) -> None:
        self._ops, self._has_bias = ops, bias is not None
        self._prepared = ops.prepare_linear(weight.data, None if bias is None else bias.data)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._ops.linear(x if x.stride(-1) == 1 else x.contiguous(), self._prepared)
        return out if bias is None or self._has_bias else out.add_(bias)

    def embedding(self, layer: nn.Module, input_: Tensor) -> Tensor:
        return self._ops.weight_rows(self._prepared, input_)


def release(weight: Tensor) -> None:
    """Free a parameter's memory. Models still read its dtype and device."""
    weight.data = weight.new_empty(0)


def prepare_linear_layers(model: Any, ops: Ops, *, with_head: bool) -> None:
    """One at a time, so that memory never holds more than one weight twice."""
    for layer in model.modules():
        if _is_plain_linear(layer):
            adds_bias = not layer.skip_bias_add and getattr(layer, "tp_size", 1) == 1
            layer.quant_method = PreparedMethod(
                ops, layer.weight, layer.bias if adds_bias else None
            )
            release(layer.weight)
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    # A model without a head of its own scores tokens with its embedding.
    heads = [layer for layer in tables if isinstance(layer, ParallelLMHead)] or [
        layer for layer in tables if layer is getattr(model, "lm_head", None)
    ]
    for head in heads:
        if with_head and head.weight.numel():
            weight, method = head.weight, PreparedMethod(ops, head.weight, None)
            address = weight.data_ptr()
            for tied in [table for table in tables if table.weight.data_ptr() == address]:
                tied.quant_method = method
                release(tied.weight)


def _is_plain_linear(layer: Any) -> bool:
    """A subclass with a `forward` of its own, such as a router's, may read the weight itself."""
    return (
        isinstance(layer, LinearBase)
        and type(layer.quant_method) is UnquantizedLinearMethod
        and type(layer).forward.__module__ == LinearBase.__module__
        and layer.weight.dim() == 2
    )

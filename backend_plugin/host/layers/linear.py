"""Hands linear layers and the output head to the device, which keeps the only copy of a weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.ops import Ops
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.host.layers.torch_layers import TiedEmbedding, convert
from backend_plugin.host.quantization.method import CheckpointMethod
from backend_plugin.host.quantization.on_load import bits_of_outputs, bits_on_load

# These overrides leave the weight to `quant_method`. DeepSeek's reads it only on CUDA, and that of
# Nemotron's audio tower only reshapes. They are named, because importing a model takes seconds.
_PLAIN_FORWARDS = ("DeepSeekV2FusedQkvAProjLinear.forward", "_TowerLinear.forward")


class PreparedMethod(UnquantizedLinearMethod):
    """Replaces a layer's `quant_method`. The layer's own code still shards and reduces."""

    def __init__(self, ops: Ops, *parts: Any, has_bias: bool, order: Tensor | None = None) -> None:
        """`parts` are the prepared weights. A fused layer has several only if their formats differ.

        `order` lists the inputs as the weight has them, if it is in activation order.
        """
        self._ops, self._parts, self._has_bias, self._order = ops, parts, has_bias, order

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """vLLM calls this for a layer that was rounded as it loaded. It is already packed."""

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._order is not None:
            x = x.index_select(-1, self._order)
        x = x if x.stride(-1) == 1 else x.contiguous()
        outs = [self._ops.linear(x, part) for part in self._parts]
        out = outs[0] if len(outs) == 1 else torch.cat(outs, -1)
        return out if bias is None or self._has_bias else out.add_(bias)

    def embedding(self, layer: nn.Module, input_: Tensor) -> Tensor:
        return self._ops.weight_rows(self._parts[0], input_)


def release(weight: Tensor) -> None:
    """Free a parameter's memory, but keep its dtype and device, which models still read."""
    weight.data = weight.new_empty(0)


def take_dense_weight(layer: LinearBase) -> Tensor:
    """Remove and return the weight, as floats, of a layer whose owner multiplies by it itself."""
    if isinstance(layer.quant_method, CheckpointMethod):
        weight = layer.quant_method.take_weight(layer).dense().to(layer.weight.device)
        if (order := layer.quant_method.order) is not None:
            weight = weight[:, order.argsort()]
    elif isinstance(layer.quant_method, PreparedMethod):
        raise RuntimeError(f"{layer.prefix} was rounded as it loaded; see model/early_packing.py")
    else:
        weight = layer.weight.data
        release(layer.weight)
    layer.quant_method = UnquantizedLinearMethod()
    return weight


def prepare_linear_layers(
    model: nn.Module, ops: Ops, *, with_head: bool, head_bits: int | None
) -> None:
    """Hand over the weights one by one, so that only one at a time is in memory twice."""
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            prepare_linear_layer(layer, ops)
    _prepare_quantized_heads(model, ops, with_head)
    if with_head:
        _prepare_heads(model, ops, head_bits)


def is_rounded(layer: LinearBase) -> bool:
    """Whether `--quantization` will round the layer, which has not been handed over yet."""
    return bits_on_load(layer) is not None and can_be_replaced(layer)


def can_be_replaced(layer: LinearBase) -> bool:
    """Whether the layer has a weight of floats that nothing but its `quant_method` reads."""
    return _has_floats(layer) and has_plain_forward(layer)


def fused_bias(layer: LinearBase) -> Tensor | None:
    """Under tensor parallelism, vLLM decides in each call whether this rank adds the bias."""
    adds_bias = not layer.skip_bias_add and layer.tp_size == 1
    return layer.bias.data if adds_bias and layer.bias is not None else None


def _has_floats(layer: LinearBase) -> bool:
    # `take_dense_weight` leaves an empty weight.
    is_plain = type(layer.quant_method) is UnquantizedLinearMethod
    return is_plain and layer.weight.dim() == 2 and layer.weight.numel() > 0


def has_plain_forward(layer: LinearBase) -> bool:
    forward = type(layer).forward
    return forward.__module__ == LinearBase.__module__ or forward.__qualname__ in _PLAIN_FORWARDS


def prepare_linear_layer(layer: LinearBase, ops: Ops) -> None:
    """Hand over the layer's weight, unless that has been done."""
    bias = fused_bias(layer)
    if isinstance(method := layer.quant_method, CheckpointMethod):
        layer.quant_method = prepared_from([method.take_weight(layer)], bias, ops, method.order)
        return
    if not _has_floats(layer):
        return
    if is_rounded(layer):
        sizes, bits = zip(*bits_of_outputs(layer), strict=True)
        rounded = list(map(ops.quantize, layer.weight.data.split(sizes), bits))
        layer.quant_method = prepared_from(rounded, bias, ops)
    else:
        prepared = ops.prepare_linear(layer.weight.data, bias)
        layer.quant_method = PreparedMethod(ops, prepared, has_bias=bias is not None)
    # A subclass with a `forward` of its own, such as a router's, may read the weight too.
    if has_plain_forward(layer):
        release(layer.weight)


def prepared_from(
    weights: Sequence[QuantizedWeight], bias: Tensor | None, ops: Ops, order: Tensor | None = None
) -> PreparedMethod:
    """Each weight computes the outputs that follow those of the one before it."""
    sizes = [weight.shape[0] for weight in weights]
    biases = [None] * len(weights) if bias is None else bias.split(sizes)
    parts = [
        ops.prepare_integer_linear(weight, own)
        if isinstance(weight, IntegerWeight)
        else ops.prepare_quantized_linear(weight, own)
        for weight, own in zip(weights, biases, strict=True)
    ]
    return PreparedMethod(ops, *parts, has_bias=bias is not None, order=order)


def _prepare_quantized_heads(model: nn.Module, ops: Ops, with_head: bool) -> None:
    for head in output_heads(model):
        if isinstance(method := head.quant_method, CheckpointMethod):
            if not with_head:
                raise UnsupportedError(
                    "head_dtype for a checkpoint whose output head is quantized", "Leave it out."
                )
            head.quant_method = prepared_from([method.take_weight(head)], None, ops)


def output_heads(model: nn.Module) -> list[VocabParallelEmbedding]:
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    return [x for x in tables if isinstance(x, ParallelLMHead)] or _tied_heads(model, tables)


def _prepare_heads(model: nn.Module, ops: Ops, bits: int | None) -> None:
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    for head in output_heads(model):
        if head.weight.numel():
            address = head.weight.data_ptr()
            prepared = _prepare_head(ops, head.weight.data, bits)
            method = PreparedMethod(ops, prepared, has_bias=False)
            for tied in [table for table in tables if table.weight.data_ptr() == address]:
                tied.quant_method = method
                release(tied.weight)
            for plain in model.modules():
                if isinstance(plain, nn.Embedding) and plain.weight is head.weight:
                    convert(plain, TiedEmbedding, ops, prepared)


def _prepare_head(ops: Ops, weight: Tensor, bits: int | None) -> Any:
    if bits is None:
        return ops.prepare_linear(weight, None)
    return ops.prepare_integer_linear(ops.quantize(weight, bits), None)


def _tied_heads(
    model: nn.Module, tables: list[VocabParallelEmbedding]
) -> list[VocabParallelEmbedding]:
    """A model without a head of its own scores tokens with its embedding."""
    embedding = getattr(getattr(model, "model", None), "embed_tokens", None)
    return [layer for layer in tables if layer is getattr(model, "lm_head", embedding)]

"""Counts the memory of a model's weights, from a model that is built but not yet loaded."""

from typing import NamedTuple

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.layers.linear import LinearBase

from backend_plugin.core.integers import GROUP_MULTIPLE
from backend_plugin.host.current import current_device
from backend_plugin.host.gguf.loader import GgufLoader
from backend_plugin.host.layers.experts import checkpoint_experts_of
from backend_plugin.host.layers.linear import output_heads
from backend_plugin.host.model.early_packing import layers_packed_early, weights_of
from backend_plugin.host.quantization.experts import Projection
from backend_plugin.host.quantization.formats import SCALE_BYTES
from backend_plugin.host.quantization.on_load import (
    bits_of_outputs,
    bits_on_load,
    head_bits_on_load,
)


class WeightSizes(NamedTuple):
    loaded: int  # the bytes that the weights take while the model serves
    loading: int  # the most that they take at any time


def weight_sizes(
    model: nn.Module, config: ModelConfig, load_config: LoadConfig, gguf: GgufLoader | None
) -> WeightSizes:
    """If there is a GGUF file, its loader must have taken over the layers that it packs."""
    total, largest = (gguf.packed_bytes, gguf.scratch_bytes) if gguf else (0, 0)
    total += sum(weight.nbytes for weight in model.parameters())
    for layer in layers_packed_early(model, load_config):
        unpacked = sum(weight.nbytes for weight in weights_of(layer))
        total += _packed_bytes(layer) - unpacked
        largest = max(largest, unpacked)
    loaded = total
    # A drafter may share the output head, so that stays in floats until both models have loaded.
    if (bits := head_bits_on_load(config)) and config.head_dtype == config.dtype:
        for head in output_heads(model):
            rounded = _rounded_bytes(head.weight, bits)
            loaded += rounded - head.weight.nbytes
            largest = max(largest, rounded)
    return WeightSizes(loaded, total + largest)


def _packed_bytes(layer: nn.Module) -> int:
    if experts := checkpoint_experts_of(layer):
        return experts.count * (_matrix_bytes(experts.up) + _matrix_bytes(experts.down))
    if isinstance(layer, LinearBase):
        return sum(_rounded_bytes(layer.weight[:n], bits) for n, bits in bits_of_outputs(layer))
    bits = bits_on_load(layer)
    assert bits is not None
    return sum(_rounded_bytes(weight, bits) for weight in weights_of(layer))


def _rounded_bytes(weight: Tensor, bits: int) -> int:
    """Each block of inputs has its codes and an int8 scale."""
    if current_device().capabilities.expands_rounded_weights:
        return weight.nbytes
    blocks = -(-weight.shape[-1] // GROUP_MULTIPLE)
    return weight.shape[:-1].numel() * (blocks * (GROUP_MULTIPLE * bits // 8 + 1) + SCALE_BYTES)


def _matrix_bytes(projection: Projection) -> int:
    return projection.parts * projection.outputs * projection.format.row_bytes(projection.inputs)

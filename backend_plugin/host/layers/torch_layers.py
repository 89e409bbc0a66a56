"""Moves the layers that a model takes straight from torch to the device's ops.

torch chooses a GEMM kernel by the batch's shape, which would break batch invariance. On most CPUs
it also has no fast convolution in 16 bits.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from vllm.config import ModelConfig

from backend_plugin.compat.patching import rebind
from backend_plugin.core.device import Device
from backend_plugin.core.ops import Ops

_PATCH = "torch_layers_on_device"


class _Converted:
    """A mixin for a layer whose class is changed after loading, so that no reference goes stale."""

    ops: Ops
    prepared: Any


class PluginLayerNorm(_Converted, nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if input.stride(-1) != 1 or (self.weight is not None and self.weight.dtype != input.dtype):
            return super().forward(input)
        return self.ops.layer_norm(input, self.weight, self.bias, self.eps)


class PluginLinear(_Converted, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return self.ops.linear(input.contiguous(), self.prepared)


class PluginConv1d(_Converted, nn.Conv1d):
    """A GEMM whose rows are overlapping windows of the input, with the channels innermost."""

    def forward(self, input: Tensor) -> Tensor:
        padding, channels = int(self.padding[0]), self.in_channels
        frames = functional.pad(input.mT, (0, 0, padding, padding)).flatten(-2)
        windows = frames.unfold(-1, self.kernel_size[0] * channels, self.stride[0] * channels)
        return self.ops.linear(windows, self.prepared).mT


class TiedEmbedding(_Converted, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return self.ops.weight_rows(self.prepared, input)


def convert_torch_layers(model: nn.Module, config: ModelConfig, device: Device) -> None:
    """A layer of a subclass is left alone, as it may compute something else."""
    ops, has_fast_norm = device.ops, device.capabilities.fast_encoder_ops
    for layer in model.modules():
        if type(layer) is nn.LayerNorm and has_fast_norm and len(layer.normalized_shape) == 1:
            convert(layer, PluginLayerNorm, ops)
        elif type(layer) is nn.Linear and config.runner_type == "pooling":
            _pack(layer, layer.weight.data, PluginLinear, ops)
        elif type(layer) is nn.Conv1d and config.is_encoder_decoder and _is_plain(layer):
            _pack(layer, layer.weight.data.mT.flatten(1), PluginConv1d, ops)


def convert(layer: Any, replacement: type[_Converted], ops: Ops, prepared: Any = None) -> None:
    rebind(_PATCH, layer, __class__=replacement)
    layer.ops, layer.prepared = ops, prepared


def _pack(
    layer: nn.Linear | nn.Conv1d, matrix: Tensor, replacement: type[_Converted], ops: Ops
) -> None:
    """The layer keeps its own weight. These are small, and some models read or tie them."""
    bias = None if layer.bias is None else layer.bias.data
    convert(layer, replacement, ops, ops.prepare_linear(matrix, bias))


def _is_plain(layer: nn.Conv1d) -> bool:
    pads_with_zeros = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return pads_with_zeros and layer.groups == 1 and layer.dilation == (1,)

"""Gives a linear layer the parameters of a checkpoint format, for vLLM's loaders to fill."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.core.integers import GROUP_MULTIPLE, IntegerWeight
from backend_plugin.host.quantization.formats import Format, Stored


@register_weight_loader_v2_supported_method
class CheckpointMethod(LinearMethodBase):
    """It lasts until the layer is packed."""

    def __init__(self, checkpoint_format: Format, layer_name: str) -> None:
        bits, group_size = checkpoint_format.bits, checkpoint_format.group_size
        if bits not in (4, 8) or group_size % GROUP_MULTIPLE:
            raise UnsupportedError(
                f"{bits}-bit weights in groups of {group_size or 'a whole row'}",
                f"Use a checkpoint with 4 or 8 bits, in groups of a multiple of {GROUP_MULTIPLE}.",
            )
        self._format, self._layer_name = checkpoint_format, layer_name

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._inputs, self._parts = input_size_per_partition, output_partition_sizes
        self._dtype, unit = params_dtype, self._format.group_size or self._format.codes_per_word
        if self._inputs != input_size and self._inputs % unit:
            raise UnsupportedError(
                f"a split of {self._layer_name} into {self._inputs} inputs for each rank",
                f"The checkpoint groups them by {unit}: lower --tensor-parallel-size.",
            )
        self._stored = self._format.stored(self._parts, self._inputs)
        # vLLM does not look for missing tensors in a quantized checkpoint.
        is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        self._unread_parts = dict.fromkeys(self._stored, 0 if is_dummy else len(self._parts))

        def load(name: str, target: Any, weight: Tensor, *shard: Any, **named: Any) -> Any:
            part = next(iter([*shard, *named.values()]), None)  # None where one tensor has them all
            parts = self._parts if part is None else part if isinstance(part, tuple) else [part]
            self._unread_parts[name] -= len(parts)
            return extra_weight_attrs["weight_loader"](target, weight, *shard, **named)

        for name, stored in self._stored.items():
            layer.register_parameter(name, self._parameter(stored, partial(load, name)))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise RuntimeError(f"{self._layer_name} was called before its weight was packed")

    def take_weight(self, layer: Any) -> IntegerWeight:
        """The layer keeps only an empty `weight`, whose dtype and device models may read."""
        if unread := [name for name, parts in self._unread_parts.items() if parts > 0]:
            raise PluginError(
                f"The checkpoint lacks all or part of {self._layer_name}.{unread[0]}, which its "
                "quantization_config calls for. Download or write it again."
            )
        tensors = {name: getattr(layer, name).data for name in self._stored}
        values, scales, zeros = self._format.unpack(tensors, self._parts, self._inputs)
        for name in tensors:
            delattr(layer, name)
        layer.weight = torch.nn.Parameter(values.new_empty(0, dtype=self._dtype), False)
        return IntegerWeight.evenly_spaced(
            self._dtype, self._format.bits, values, scales, zeros, self._format.group_size
        )

    def _parameter(self, stored: Stored, weight_loader: Any) -> Any:
        data = torch.empty(stored.shape, dtype=stored.dtype)
        settings: dict[str, Any] = {"data": data, "weight_loader": weight_loader}
        if stored.output_dim is None:
            if data.is_floating_point():
                return parameter.PerTensorScaleParameter(**settings)
            return parameter.BasevLLMParameter(**settings)
        settings["output_dim"] = stored.output_dim
        if stored.packed_dim is not None:
            settings.update(packed_dim=stored.packed_dim, packed_factor=self._format.codes_per_word)
        if stored.input_dim is None:
            if stored.packed_dim is None:
                return parameter.ChannelQuantScaleParameter(**settings)
            return parameter.PackedColumnParameter(**settings)
        if stored.packed_dim is None:
            return parameter.ModelWeightParameter(input_dim=stored.input_dim, **settings)
        return parameter.PackedvLLMParameter(input_dim=stored.input_dim, **settings)

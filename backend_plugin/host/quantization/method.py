"""Gives a linear layer the parameters of a checkpoint format, for vLLM's loaders to fill."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.core.integers import IntegerWeight
from backend_plugin.host.quantization.formats import Format, Stored


def refuse_split_inputs(layer_name: str, stored: Format, inputs: int, ranks: int) -> None:
    """Raise unless each of the ranks would get whole groups of a layer's inputs."""
    if ranks == 1:
        return
    if stored.reorders:
        raise UnsupportedError(
            f"tensor parallelism for {layer_name}, which is in activation order",
            "Each of its groups has inputs of every rank. Use --pipeline-parallel-size instead.",
        )
    multiple = stored.group_size or stored.codes_per_word
    if inputs % (multiple * ranks):
        raise UnsupportedError(
            f"a split of {layer_name} into {inputs // ranks} inputs for each rank",
            f"The checkpoint groups them by {multiple}: lower --tensor-parallel-size.",
        )


@register_weight_loader_v2_supported_method
class CheckpointMethod(LinearMethodBase):
    """The `quant_method` of a layer while it loads. It is replaced once the weight is packed."""

    def __init__(self, checkpoint_format: Format, layer_name: str) -> None:
        self.format, self._layer_name = checkpoint_format, layer_name
        # The inputs sorted by group, if they are in activation order. It is set after loading.
        self.order: Tensor | None = None

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._inputs, self._parts = input_size_per_partition, output_partition_sizes
        self._dtype = params_dtype
        self._whole_inputs = input_size
        self.refuse_split(input_size // self._inputs)
        self._stored = self.format.stored(self._parts, self._inputs)
        self._is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        for name, stored in self._stored.items():
            created = self._parameter(stored, extra_weight_attrs["weight_loader"])
            layer.register_parameter(name, created)

    def refuse_split(self, ranks: int) -> None:
        refuse_split_inputs(self._layer_name, self.format, self._whole_inputs, ranks)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise RuntimeError(f"{self._layer_name} was called before its weight was packed")

    def take_weight(self, layer: nn.Module) -> IntegerWeight:
        """Remove the layer's tensors, and return them as one weight.

        Its inputs are in `order`, if there is one. The layer keeps an empty `weight`, because
        models may read its dtype and device.
        """
        tensors = {name: getattr(layer, name).data for name in self._stored}
        values, scales, zeros = self.format.unpack(tensors, self._parts, self._inputs)
        if self.format.bits == 4 and "weight" in tensors:
            values = self._within_four_bits(values)
        if self.order is not None:
            self.order = self.order.to(values.device)
            values = values[:, self.order]
        for name in tensors:
            delattr(layer, name)
        layer.weight = nn.Parameter(values.new_empty(0, dtype=self._dtype), False)
        return IntegerWeight.evenly_spaced(
            self._dtype, self.format.bits, values, scales, zeros, self.format.group_size
        )

    def _within_four_bits(self, values: Tensor) -> Tensor:
        """Check 4-bit weights that are stored a byte each, whose shape cannot show their width."""
        if not self._is_dummy and (values.min() < -8 or values.max() > 7):
            raise PluginError(
                f"{self._layer_name}.weight holds values of more than 4 bits, but the "
                "checkpoint's num_bits is 4. Correct its quantization_config."
            )
        return values.clamp_(-8, 7)

    def _parameter(self, stored: Stored, weight_loader: Any) -> Any:
        data = torch.empty(stored.shape, dtype=stored.dtype)
        settings: dict[str, Any] = {"data": data, "weight_loader": weight_loader}
        if stored.output_dim is None:
            if data.is_floating_point():
                return parameter.PerTensorScaleParameter(**settings)
            return parameter.BasevLLMParameter(**settings)
        settings["output_dim"] = stored.output_dim
        if stored.packed_dim is not None:
            settings.update(packed_dim=stored.packed_dim, packed_factor=self.format.codes_per_word)
        if stored.input_dim is None:
            if stored.packed_dim is None:
                return parameter.ChannelQuantScaleParameter(**settings)
            return parameter.PackedColumnParameter(**settings)
        if stored.packed_dim is None:
            return parameter.ModelWeightParameter(input_dim=stored.input_dim, **settings)
        return parameter.PackedvLLMParameter(input_dim=stored.input_dim, **settings)

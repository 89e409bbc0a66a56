"""Gives a linear layer the parameters of a checkpoint format, for vLLM's loaders to fill."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    QKVParallelLinear,
    register_weight_loader_v2_supported_method,
)

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.host.current import current_device
from backend_plugin.host.quantization.fields import ROUND_INSTEAD
from backend_plugin.host.quantization.formats import Format, Stored
from backend_plugin.host.quantization.mimo import is_own_share


def for_unpacking(stored: Tensor) -> Tensor:
    """One of a layer's tensors, in the memory where this device has its codes unpacked."""
    return stored.to("cpu", copy=True) if current_device().capabilities.unpacks_on_host else stored


def refuse_split_inputs(layer_name: str, stored: Format, inputs: int, ranks: int) -> None:
    """Raise unless each of the ranks would get whole groups of a layer's inputs."""
    if inputs % stored.input_multiple:
        raise UnsupportedError(
            f"{layer_name} with {inputs} inputs in this format",
            f"It needs a multiple of {stored.input_multiple}. {ROUND_INSTEAD}",
        )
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


def refuse_split_outputs(layer_name: str, stored: Format, parts: Sequence[int], ranks: int) -> None:
    """Raise if a block of outputs that share their scales would be cut. `parts` are one rank's."""
    multiple = stored.output_multiple
    if ranks > 1 and any(size % multiple for size in parts):
        raise UnsupportedError(
            f"a split of {layer_name} into {' + '.join(map(str, parts))} outputs for each rank",
            f"The checkpoint groups them by {multiple}: lower --tensor-parallel-size.",
        )
    if any(size % multiple for size in parts[:-1]):
        raise UnsupportedError(
            f"blocks of {multiple} outputs in {layer_name}, whose parts have {list(parts)} outputs",
            f"vLLM fuses those parts into one layer. {ROUND_INSTEAD}",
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
        self._refuse_parts(self._parts, output_size // sum(self._parts))
        # vLLM's loaders read this to find each part's rows in a table of blocks.
        vars(layer)["weight_block_size"] = [self.format.output_multiple, self.format.group_size]
        self._stored = self.format.stored(self._parts, self._inputs)
        self._is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        for name, stored in self._stored.items():
            created = self._parameter(stored, extra_weight_attrs["weight_loader"])
            layer.register_parameter(name, created)

    def refuse_split(self, ranks: int) -> None:
        refuse_split_inputs(self._layer_name, self.format, self._whole_inputs, ranks)

    def refuse_column_split(self, layer: nn.Module, ranks: int) -> None:
        """For a layer that was built on one rank. Ranks may share a KV head, but never cut one."""
        parts = [max(size // ranks, 1) for size in self._parts]
        if isinstance(layer, QKVParallelLinear):
            parts[1:3] = max(parts[1], layer.head_size), max(parts[2], layer.v_head_size)
        self._refuse_parts(parts, ranks)

    def _refuse_parts(self, parts: Sequence[int], ranks: int) -> None:
        model = get_current_vllm_config().model_config
        if not is_own_share(model, self._layer_name, ranks):
            refuse_split_outputs(self._layer_name, self.format, parts, ranks)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise RuntimeError(f"{self._layer_name} was called before its weight was packed")

    def take_weight(self, layer: nn.Module) -> QuantizedWeight:
        """Remove the layer's tensors. The weight's inputs are in `order`, if there is one."""
        tensors = {kind: for_unpacking(x) for kind, x in self._take_tensors(layer).items()}
        for kind, tensor in tensors.items():
            if not self._is_dummy and (flaw := self.format.flaw(kind, tensor)):
                raise PluginError(f"The checkpoint's tensor for {self._layer_name}.{kind} {flaw}.")
        unpacked = self.format.unpack(tensors, self._parts, self._inputs)
        if self.order is not None:
            order = self.order.to(unpacked.values.device)
            unpacked = unpacked._replace(values=unpacked.values[:, order])
            self.order = self.order.to(layer.get_parameter("weight").device)
        return self.format.weight(self._dtype, unpacked)

    def _take_tensors(self, layer: nn.Module) -> dict[str, Tensor]:
        """The layer keeps an empty `weight`, because models may read its dtype and device."""
        tensors = {name: getattr(layer, name).data for name in self._stored}
        for name in tensors:
            delattr(layer, name)
        empty = next(iter(tensors.values())).new_empty(0, dtype=self._dtype)
        layer.weight = nn.Parameter(empty, False)
        return tensors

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
        if stored.is_blocked:
            return parameter.BlockQuantScaleParameter(input_dim=stored.input_dim, **settings)
        if stored.packed_dim is None:
            return parameter.ModelWeightParameter(input_dim=stored.input_dim, **settings)
        return parameter.PackedvLLMParameter(input_dim=stored.input_dim, **settings)


class HeadMethod(CheckpointMethod):
    """The same for an output head, whose vocabulary vLLM pads."""

    def create_weights(self, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        kwargs["weight_loader"] = partial(_load_into_head, layer)
        super().create_weights(layer, *args, **kwargs)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        raise UnsupportedError(
            f"a quantized {self._layer_name} that is tied to the embedding",
            "If the checkpoint has the tensors of both, set tie_word_embeddings to false.",
        )


def _load_into_head(head: Any, param: Any, loaded_weight: Tensor) -> None:
    """vLLM's own loader can pad only the first dimension, where GPTQ and AWQ need the second."""
    if (dim := getattr(param, "output_dim", None)) is None:
        param.data.copy_(loaded_weight)
        return
    packing = param.packed_factor if getattr(param, "packed_dim", None) == dim else 1
    shard = head.shard_indices
    first, end = shard.org_vocab_start_index // packing, -(-shard.org_vocab_end_index // packing)
    param.data.narrow(dim, 0, end - first).copy_(loaded_weight.narrow(dim, first, end - first))
    param.data.narrow(dim, end - first, param.shape[dim] - (end - first)).zero_()

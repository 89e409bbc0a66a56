"""Gives a layer of experts the parameters of a checkpoint format, and fills them.

A checkpoint stores each projection of each expert like a linear layer. vLLM loads the gate and up
projections into parameters whose names start with `w13_`, and the down projection into `w2_`.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from backend_plugin.core.ops import ExpertActivation, QuantizedExperts
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.host.quantization.formats import Format, Stored, Unpacked
from backend_plugin.host.quantization.method import (
    for_unpacking,
    refuse_split_inputs,
    refuse_split_outputs,
)


class ExpertFormats(NamedTuple):
    up: Format  # of the gate projection too
    down: Format


def expert_share(layer: RoutedExperts) -> range:
    """The experts that this rank holds: all, unless --enable-expert-parallel divides them."""
    moe = layer.moe_config
    if not moe.use_ep:
        return range(moe.num_local_experts)
    # vLLM gives the first ranks one more each, if the experts do not divide evenly.
    each, spare = divmod(moe.num_experts, moe.ep_size)
    first = moe.ep_rank * each + min(moe.ep_rank, spare)
    return range(first, first + moe.num_local_experts)


class StoresExperts:
    """A quantization config whose checkpoint may have quantized experts."""

    @abstractmethod
    def create_experts(self, layer: RoutedExperts) -> "CheckpointExperts | None":
        """Give the layer the checkpoint's parameters, or return None if it stores floats."""


@dataclass
class Projection:
    """This rank's share of one projection of every expert, or of the gate and up projections."""

    format: Format
    parts: int  # 2 for the gate and up projections together, or else 1
    outputs: int  # of one part
    inputs: int
    # Each is [experts, parts, ...], under the name that it has in the checkpoint.
    tensors: dict[str, nn.Parameter]
    # [experts, inputs]: each expert's inputs sorted by group, if they are in activation order.
    orders: Tensor | None = None
    bias: nn.Parameter | None = None  # [experts, parts, outputs]

    def unpack(self, expert: int) -> Unpacked:
        parts = [
            self.format.unpack(
                {kind: for_unpacking(x.data[expert, part]) for kind, x in self.tensors.items()},
                [self.outputs],
                self.inputs,
            )
            for part in range(self.parts)
        ]
        tables = zip(*parts, strict=True)
        joined = Unpacked._make(None if x[0] is None else torch.cat(x) for x in tables)
        if self.orders is not None:
            joined = joined._replace(values=joined.values[:, for_unpacking(self.orders[expert])])
        return joined if self.format.may_have_zeros else joined._replace(zeros=None)


class CheckpointExperts:
    """Holds a layer's experts as the checkpoint stores them, until the device has packed them."""

    def __init__(
        self, layer: RoutedExperts, formats: ExpertFormats, *, interleaved: bool = False
    ) -> None:
        """If `interleaved`, the checkpoint has the gate and up projections in one matrix."""
        moe = layer.moe_config
        self.count, self._dtype = moe.num_local_experts, layer.params_dtype
        self._layer_name, self._rank = layer.layer_name, moe.tp_rank
        self.share = expert_share(layer)
        hidden, inner = moe.hidden_dim, moe.intermediate_size_per_partition
        self.whole_inner = inner * moe.tp_size
        parts = 2 if moe.is_act_and_mul else 1
        sizes = (1, parts * inner) if interleaved else (parts, inner)
        self.up = Projection(formats.up, *sizes, hidden, {})
        self.down = Projection(formats.down, 1, hidden, inner, {})
        self.refuse_split(moe.tp_size)
        self._add_parameters(layer, "w13", self.up, self.whole_inner, hidden)
        self._add_parameters(layer, "w2", self.down, hidden, self.whole_inner)

    def refuse_split(self, ranks: int) -> None:
        """Ranks divide the outputs of `up` and the inputs of `down`."""
        refuse_split_inputs(self._layer_name, self.down.format, self.whole_inner, ranks)
        refuse_split_inputs(self._layer_name, self.up.format, self.up.inputs, 1)
        refuse_split_outputs(self._layer_name, self.up.format, [self.whole_inner // ranks], ranks)

    def parameters(self) -> list[nn.Parameter]:
        return [*self.up.tensors.values(), *self.down.tensors.values()]

    def unpacked(self, activation: ExpertActivation) -> QuantizedExperts:
        """Each matrix is unpacked only when the device asks for it."""
        up, down = self._weights(self.up, self.down.orders), self._weights(self.down, None)
        up_bias, down_bias = (
            None if x.bias is None else x.bias.data.flatten(1) for x in (self.up, self.down)
        )
        return QuantizedExperts(self.count, up, down, up_bias, down_bias, activation)

    def _weights(
        self, projection: Projection, output_orders: Tensor | None
    ) -> Iterator[QuantizedWeight]:
        """Sorting the outputs of `up` hands `down` its inputs in the order that it needs."""
        for expert in range(self.count):
            unpacked = projection.unpack(expert)
            if output_orders is not None:
                order = for_unpacking(output_orders[expert])
                rows = torch.cat([order + part * len(order) for part in range(projection.parts)])
                unpacked = Unpacked._make(x if x is None else x[rows] for x in unpacked)
            # All experts must have one format, even those whose zero points are all 0.
            yield projection.format.weight(self._dtype, unpacked, keep_zeros=True)

    def _add_parameters(
        self, layer: RoutedExperts, stem: str, projection: Projection, outputs: int, inputs: int
    ) -> None:
        """`outputs` and `inputs` are the sizes in the checkpoint, before ranks divide them."""
        whole = projection.format.stored([outputs], inputs)
        own = projection.format.stored([projection.outputs], projection.inputs)
        for kind, stored in own.items():
            data = torch.empty(self.count, projection.parts, *stored.shape, dtype=stored.dtype)
            parameter = projection.tensors[kind] = nn.Parameter(data, requires_grad=False)
            check = partial(_check, kind, whole[kind], projection.format, [outputs, inputs])
            vars(parameter).update(
                weight_loader=_Loader(check, whole[kind].shape, self._rank, self.share),
                checkpoint_shape=whole[kind].shape,
            )
            layer.register_parameter(f"{stem}_{kind}", parameter)


@dataclass(frozen=True)
class _Loader:
    """Copies one tensor of one expert. vLLM's own loader would pad or cut a misshapen one."""

    check: partial[None]
    whole_shape: tuple[int, ...]
    rank: int
    experts: range  # those that this rank holds
    supports_moe_loading = True  # vLLM passes the expert's id only to a loader that has this.

    def __call__(
        self,
        param: nn.Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        self.check(loaded_weight)
        if expert_id not in self.experts:
            return False
        slot = param.data[expert_id - self.experts.start, int(shard_id == "w3")]
        share = loaded_weight.reshape(self.whole_shape)
        for dim, size in enumerate(slot.shape):
            if size != self.whole_shape[dim]:
                share = share.narrow(dim, self.rank * size, size)
        slot.copy_(share)
        return True


def _check(kind: str, expected: Stored, stored: Format, sizes: list[int], tensor: Tensor) -> None:
    """Checkpoint accounting adds the tensor's name to these errors."""
    if (tensor.shape or (1,)) != expected.shape:
        raise RuntimeError(f"the model expects the shape {list(expected.shape)}")
    if tensor.dim() > 1 and expected.dtype != torch.float32 and tensor.dtype != expected.dtype:
        raise RuntimeError(f"it holds {tensor.dtype}, where the model expects {expected.dtype}")
    if flaw := stored.flaw(kind, tensor):
        raise RuntimeError(f"it {flaw}")
    if kind == "weight_shape" and tensor.tolist() != sizes:
        raise RuntimeError(f"it gives the shape {tensor.tolist()}, but the model expects {sizes}")


def create_checkpoint_experts(layer: RoutedExperts) -> CheckpointExperts | None:
    """Give the layer its parameters if the checkpoint's experts are quantized."""
    config = layer.quant_config
    return config.create_experts(layer) if isinstance(config, StoresExperts) else None

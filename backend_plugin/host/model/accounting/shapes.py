"""The shape that a checkpoint's tensor should have had. It is worked out only for a message."""

from collections.abc import Collection
from typing import Any

from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.parameter import PerTensorScaleParameter

from backend_plugin.host.model.accounting.ledger import Shape, Source, Target, View


def shape_that_was_read(source: Source, reads: Collection[View]) -> Shape:
    """The smallest shape that would have held everything that the loaders read from a tensor."""
    sizes = zip(source.whole.shape, source.whole.strides, strict=True)
    return tuple(
        max(view.last_offset // stride % size for view in reads) + 1 for size, stride in sizes
    )


def shape_that_fits(target: Target, source: Source, piece: View, shard: Any = None) -> Shape:
    """`piece` is the view of `source` on its way to `target`, and `shard` is vLLM's shard id."""
    layer, shape = target.layer, list(target.whole.shape)
    if stored := getattr(target.tensor, "checkpoint_shape", None):  # Quantized experts have it.
        return () if stored == (1,) and not source.whole.shape else stored
    if isinstance(layer, RoutedExperts):
        fitting = _scaled_to_fit(source, piece, _expert_slot(target, piece))
        holds_all_experts = len(fitting) == len(shape)
        return (shape[0], *fitting[1:]) if holds_all_experts else fitting
    if isinstance(layer, VocabParallelEmbedding):
        shape[0] = layer.org_vocab_size
    elif isinstance(layer, LinearBase):
        shape = _unsharded_linear(layer, target.tensor, shard)
        if len(piece.shape) == 2 and piece.strides[0] < piece.strides[1]:
            shape.reverse()  # The model transposes it, as GPT-2 does.
    elif shape and hasattr(target.tensor, "weight_loader"):
        # In any other layer, a parameter with a loader is sharded by head along dimension 0.
        shape[0] *= get_tensor_model_parallel_world_size()
    return tuple(shape)


def _unsharded_linear(layer: Any, parameter: Any, shard: Any) -> list[int]:
    """vLLM gives a parameter each of these attributes only if it is divided or packed."""
    if isinstance(parameter, PerTensorScaleParameter):
        return [1]
    shape = list(parameter.shape)
    if isinstance(layer, RowParallelLinear):
        if (dim := getattr(parameter, "input_dim", None)) is not None:
            shape[dim] *= layer.tp_size
    elif (dim := getattr(parameter, "output_dim", None)) is not None:
        is_packed = getattr(parameter, "packed_dim", None) == dim
        shape[dim] = _outputs(layer, shard) // (parameter.packed_factor if is_packed else 1)
    return shape


def _outputs(layer: Any, shard: Any) -> int:
    sizes: dict[Any, int] = {None: layer.output_size}
    if isinstance(layer, QKVParallelLinear):
        sizes = {
            "q": layer.total_num_heads * layer.head_size,
            "k": layer.total_num_kv_heads * layer.head_size,
            "v": layer.total_num_kv_heads * layer.v_head_size,
        }
    elif isinstance(layer, MergedColumnParallelLinear):
        sizes = dict(enumerate(layer.output_sizes))
    shards = shard if isinstance(shard, tuple) else (shard,)
    return sum(size for name, size in sizes.items() if shard is None or name in shards)


def _expert_slot(target: Target, piece: View) -> Shape:
    """vLLM copies all experts at once, or else one projection of one expert at a time."""
    if len(piece.shape) == len(target.whole.shape):
        return target.whole.shape
    _, rows, *columns = target.whole.shape
    holds_two = ".w13_" in target.name and target.layer.moe_config.is_act_and_mul
    return (rows // 2 if holds_two else rows, *columns)


def _scaled_to_fit(source: Source, piece: View, slot: Shape) -> Shape:
    """A piece may be transposed, so its dimensions are matched with the tensor's by stride."""
    if len(piece.shape) != len(slot) or 0 in piece.shape:
        return slot
    shape = list(source.whole.shape)
    for size, stride, wanted in zip(piece.shape, piece.strides, slot, strict=True):
        if stride in source.whole.strides:
            dim = source.whole.strides.index(stride)
            shape[dim] = shape[dim] * wanted // size
    return tuple(shape)

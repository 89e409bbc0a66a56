"""Works out which of an adapter's matrices a linear layer holds, and this rank's share of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    QKVParallelLinear,
    RowParallelLinear,
)


@dataclass(frozen=True)
class Part:
    """One matrix of the checkpoint, such as `k_proj` within `qkv_proj`."""

    name: str
    outputs: int  # on all ranks together
    own_outputs: tuple[range, ...]  # those that this rank computes, in its order


def parts_of(layer: LinearBase, name: str, fused: Mapping[str, Sequence[str]]) -> list[Part]:
    """`name` ends the layer's path, and `fused` lists the matrices in each fused layer."""
    shards, names = _shards(layer), fused.get(name, ())
    if name == "in_proj_qkvz" and (len(names), len(shards)) == (2, 4):
        return [_join(names[0], shards[:3]), _join(names[1], shards[3:])]
    if len(names) == len(shards):
        return [_join(own, [shard]) for own, shard in zip(names, shards, strict=True)]
    return [_join(name, shards)]


def own_inputs(layer: LinearBase) -> range:
    if not isinstance(layer, RowParallelLinear):
        return range(layer.input_size)
    size = layer.input_size_per_partition
    return range(layer.tp_rank * size, (layer.tp_rank + 1) * size)


def is_sharded_plainly(layer: LinearBase) -> bool:
    """Whether the functions above are right for the layer. A model may cut one in its own way."""
    if not isinstance(layer, ColumnParallelLinear | RowParallelLinear) or layer.tp_size == 1:
        return True
    loaders = [getattr(weight, "weight_loader", None) for weight in layer.parameters()]
    return all(
        getattr(loader, "__module__", None) == LinearBase.__module__
        for loader in filter(None, [layer.weight_loader, *loaders])
    )


def _shards(layer: LinearBase) -> list[tuple[int, range]]:
    """For each matrix that vLLM shards on its own: its outputs, and this rank's among them."""
    if isinstance(layer, RowParallelLinear):
        return [(layer.output_size, range(layer.output_size))]
    sizes = layer.output_partition_sizes
    if not isinstance(layer, ColumnParallelLinear):
        return [(size, range(size)) for size in sizes]
    copies = [1] * len(sizes)
    if isinstance(layer, QKVParallelLinear):  # with few KV heads, several ranks have the same one
        copies[1:3] = [layer.num_kv_head_replicas] * 2
    shards = []
    for size, count in zip(sizes, copies, strict=True):
        start = layer.tp_rank // count * size
        shards.append((size * layer.tp_size // count, range(start, start + size)))
    return shards


def _join(name: str, shards: Sequence[tuple[int, range]]) -> Part:
    total, own = 0, []
    for outputs, rows in shards:
        own.append(range(total + rows.start, total + rows.stop))
        total += outputs
    return Part(name, total, tuple(own))

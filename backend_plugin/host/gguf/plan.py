"""Decides which of a built model's layers take their weights straight from a GGUF file.

vLLM builds the model as if it were unquantized, which takes no memory until a weight is written.
The layers planned here drop those weights unwritten. Every other tensor loads as floats.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import get_pp_missing_layer_names

from backend_plugin.host.gguf.checkpoint import GgufCheckpoint, no_place_for
from backend_plugin.host.gguf.shares import Matrix, Share
from backend_plugin.host.gguf.tensor import FileTensor
from backend_plugin.host.layers.linear import can_be_replaced

# The tensor for each section of a fused layer. Ranks divide every section separately.
_FUSED_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": (*["in_proj_qkv"] * 3, "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_EXPERT_PARTS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"


class Planned(NamedTuple):
    """Either a linear layer, a layer of experts, or the tables that share one matrix."""

    layers: Sequence[nn.Module]
    # For experts, these are the first expert's up and down matrices. Otherwise each computes some
    # of the layer's outputs, and there are several only if a fused layer's parts differ in type.
    matrices: Sequence[Matrix]
    copies: int = 1  # the number of experts


def plan_layers(model: nn.Module, checkpoint: GgufCheckpoint, with_tables: bool) -> list[Planned]:
    """Raises if one of their tensors has the wrong shape."""
    planned = list(_plan_tables(model, checkpoint)) if with_tables else []
    for layer in model.modules():
        if isinstance(layer, LinearBase) and can_be_replaced(layer):
            planned += _plan_linear(layer, checkpoint)
        elif isinstance(layer, RoutedExperts):
            planned += _plan_experts(layer, checkpoint)
    return planned


def refuse_extra_tensors(model: nn.Module, checkpoint: GgufCheckpoint) -> None:
    """vLLM's models skip some tensors for which they have no parameter, such as biases."""
    known = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    for name, _ in model.named_parameters(remove_duplicate=False):
        *stem, layer, kind = name.split(".")
        known |= {".".join([*stem, part, kind]) for part in _FUSED_PARTS.get(layer, (layer,))}
    layers = [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]
    known |= {f"{x.layer_name}.{part}.weight" for x in layers for part in chain(*_EXPERT_PARTS)}
    for name, tensor in tensors_of_this_stage(model, checkpoint).items():
        if name not in known:
            raise no_place_for(tensor.name)


def tensors_of_this_stage(model: nn.Module, checkpoint: GgufCheckpoint) -> dict[str, FileTensor]:
    elsewhere = tuple(get_pp_missing_layer_names(model))
    return {name: x for name, x in checkpoint.tensors.items() if not name.startswith(elsewhere)}


def _plan_linear(layer: LinearBase, checkpoint: GgufCheckpoint) -> Iterator[Planned]:
    stem, _, last = layer.prefix.rpartition(".")
    parts = _FUSED_PARTS.get(last, (last,))
    if not (tensors := _quantized(checkpoint, stem, parts)):
        return
    outputs, inputs = layer.weight.shape
    if isinstance(layer, RowParallelLinear):
        tensors[0].require_shape(outputs, layer.input_size)
        share = Share(tensors[0], range(outputs), _nth(layer.tp_rank, inputs))
        yield Planned([layer], [Matrix([share])])
        return
    sizes = getattr(layer, "output_partition_sizes", [outputs])
    ranks = layer.tp_size if outputs < layer.output_size else 1
    shares, heights = [], dict.fromkeys(parts, 0)
    for index, (part, tensor, size) in enumerate(zip(parts, tensors, sizes, strict=True)):
        # With more ranks than KV heads, neighbouring ranks have the same head.
        copies = layer.num_kv_head_replicas if isinstance(layer, QKVParallelLinear) and index else 1
        first = heights[part] + layer.tp_rank % ranks // copies * size
        shares.append(Share(tensor, range(first, first + size), range(inputs)))
        heights[part] += size * ranks // copies
    for part, tensor in zip(parts, tensors, strict=True):
        tensor.require_shape(heights[part], inputs)
    runs = groupby(shares, lambda share: Matrix([share]).exact_type)
    yield Planned([layer], [Matrix(list(run)) for _, run in runs])


def _plan_experts(layer: RoutedExperts, checkpoint: GgufCheckpoint) -> Iterator[Planned]:
    moe = layer.moe_config
    hidden, inner = moe.hidden_dim, moe.intermediate_size_per_partition
    own, whole = _nth(moe.tp_rank, inner), inner * moe.tp_size
    for parts in _EXPERT_PARTS:
        if tensors := _quantized(checkpoint, layer.layer_name, parts):
            *ups, down = tensors
            for tensor in ups:
                tensor.require_shape(moe.num_experts, whole, hidden)
            down.require_shape(moe.num_experts, hidden, whole)
            up = Matrix([Share(tensor, own, range(hidden)) for tensor in ups])
            yield Planned([layer], [up, Matrix([Share(down, range(hidden), own)])], moe.num_experts)


def _plan_tables(model: nn.Module, checkpoint: GgufCheckpoint) -> Iterator[Planned]:
    users: dict[str, list[VocabParallelEmbedding]] = {}
    for path, table in model.named_modules():
        if f"{path}.weight" == _LAYER_EMBEDDING:
            users[_LAYER_EMBEDDING] = [table]
        elif isinstance(table, VocabParallelEmbedding):
            is_own_head = isinstance(table, ParallelLMHead) and _HEAD in checkpoint.tensors
            users.setdefault(_HEAD if is_own_head else _EMBEDDING, []).append(table)
    for name, tables in users.items():
        tensor, table = checkpoint.tensors.get(name), tables[0]
        if tensor and tensor.is_quantized:
            tensor.require_shape(table.org_vocab_size, table.embedding_dim)
            shard = table.shard_indices
            rows = range(shard.org_vocab_start_index, shard.org_vocab_end_index)
            share = Share(tensor, rows, range(table.embedding_dim))
            yield Planned(tables, [Matrix([share], len(table.weight) - len(rows))])


def _quantized(checkpoint: GgufCheckpoint, stem: str, parts: Sequence[str]) -> list[FileTensor]:
    """Nothing, unless all parts exist and one is quantized. Accounting reports a missing one."""
    names = [f"{stem}.{part}.weight" for part in parts]
    found = [tensor for name in names if (tensor := checkpoint.find(name))]
    return found if len(found) == len(parts) and any(x.is_quantized for x in found) else []


def _nth(index: int, size: int) -> range:
    return range(index * size, (index + 1) * size)

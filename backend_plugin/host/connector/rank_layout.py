"""Describes this rank's model and cache in terms that hold on any release and at any TP size."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.v1.kv_cache_interface import KVCacheConfig

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.attention import INTEGER_CACHE
from backend_plugin.host.cache.layers import cache_in_blocks, cache_layers, is_recurrent
from backend_plugin.host.cache.planner import frees_blocks_behind_window, read_group
from backend_plugin.host.connector.heads import total_kv_heads
from backend_plugin.host.layers.linear import PreparedMethod
from backend_plugin.host.quantization.on_load import bits_on_load
from backend_plugin.transfer.layout import PIECE_BYTES, LayerShard, RankLayout, Section
from backend_plugin.transfer.rank_cache import CachedLayer

# How many weights of each layer are hashed. So few lie on the first rank at any TP size.
_MARKED_ELEMENTS = 8


@dataclass(frozen=True)
class RankCache:
    layout: RankLayout
    layers: dict[str, CachedLayer]
    target_keys: dict[str, str]  # the keys of the target's `layers`, by vLLM's names for them


def describe_rank_cache(
    config: VllmConfig, cache_config: KVCacheConfig, models: Sequence[nn.Module], device: Device
) -> RankCache:
    """`models` are the target and then any drafter."""
    groups = [read_group(group) for group in cache_config.kv_cache_groups]
    group_of = {name: index for index, group in enumerate(groups) for name in group.specs}
    layers, target_keys, seen = {}, {}, Counter[str]()
    for name, module in cache_layers(config).items():
        if name not in group_of:
            continue  # it reads another layer's cache
        group, is_draft = groups[group_of[name]], getattr(module, "is_draft_layer", False)
        spec, number = group.specs[name], _layer_number(name)
        # Both instances must give a layer the same key. vLLM's names will not do: they change
        # between releases, and a drafter's depend on the number of pipeline stages.
        kind = "recurrent" if is_recurrent(spec) else "attention"
        stem = "draft layer" if is_draft else f"{kind} layer {number}"
        key = f"{stem}.{seen[stem]}" if seen[stem] else stem
        seen[stem] += 1

        model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
        if is_draft:
            speculation = config.speculative_config
            model, ranks = speculation.draft_model_config, speculation.draft_tensor_parallel_size
        else:
            target_keys[name] = key
        if is_recurrent(spec):
            row_tokens, views = 0, module.states_by_head()
        else:
            row_tokens = device.capabilities.block_size_multiple
            architecture = model.model_arch_config if is_draft else model.model_arch_config[number]
            total = total_kv_heads(name, spec, architecture, ranks)
            tiles = device.ops.cache_tiles(cache_in_blocks(module, spec), row_tokens)
            views = [(total, view) for view in tiles]
        sections = tuple(_section(name, total, view, ranks) for total, view in views)
        slides = frees_blocks_behind_window(cache_config.kv_cache_groups[group_of[name]])
        shard = LayerShard(sections, row_tokens, group.block_size, slides)
        layers[key] = CachedLayer(shard, group_of[name], [view for _, view in views])

    layout = RankLayout(
        config.model_config.model,
        _facts(config, device),
        dict(_weight_marks(models, device)) if get_tensor_model_parallel_rank() == 0 else {},
        {key: layer.shard for key, layer in layers.items()},
    )
    return RankCache(layout, layers, target_keys)


def _layer_number(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)


def _section(name: str, total_heads: int, view: Tensor, ranks: int) -> Section:
    rank = get_tensor_model_parallel_rank() % ranks
    section = Section.of_rank(total_heads, view[0, 0, 0].nbytes, rank, ranks)
    if section.heads != view.shape[2] or section.head_bytes > PIECE_BYTES:
        raise UnsupportedError(
            f"KV transfer of {name}, with {view.shape[2]} of {total_heads} heads on each of "
            f"{ranks} ranks and {section.head_bytes} bytes in each",
            f"Heads must divide evenly, and take at most {PIECE_BYTES} bytes.",
        )
    return section


def _facts(config: VllmConfig, device: Device) -> dict[str, str]:
    model = config.model_config
    text, rounded = model.hf_text_config, config.cache_config.cache_dtype == INTEGER_CACHE
    rope = getattr(text, "rope_parameters", None) or {}
    return {
        "number of layers": str(model.get_total_num_hidden_layers()),
        "hidden size": str(model.get_hidden_size()),
        "dtype": str(model.dtype).removeprefix("torch."),
        "cache dtype": INTEGER_CACHE if rounded else "the model's",
        "device": device.name,  # each arranges a tile in its own way
        "RoPE base and factor": str(
            [float(rope.get(key) or 0) for key in ("rope_theta", "factor")]
        ),
    }


def _weight_marks(models: Sequence[nn.Module], device: Device) -> Iterator[tuple[str, int]]:
    """Yields a checksum of each linear layer's first weights, to show that two models are equal.

    The model's name cannot show that. Two fine-tunes may share a name, and one may have two paths.
    """
    first_row = torch.zeros(1, dtype=torch.int64, device=device.torch_device)
    for owner, model in zip(("", "the drafter's "), models, strict=False):
        for name, layer in model.named_modules():
            if isinstance(layer, RowParallelLinear) and bits_on_load(layer):
                continue  # each rank rounds its part of a row with a scale of its own
            if isinstance(layer, LinearBase) and isinstance(layer.quant_method, PreparedMethod):
                start = layer.quant_method.embedding(layer, first_row)[0, :_MARKED_ELEMENTS]
                yield owner + name, zlib.crc32(start.float().cpu().numpy().tobytes())

"""One interface to vLLM's KV cache planner, whose own differs between releases."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheSpec, MambaSpec

from backend_plugin.compat.patching import gate_is_open, patch_is_active
from backend_plugin.compat.probes import call_with_accepted, find_symbol, has_symbol
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.cache.layers import (
    attention_chunk_size,
    cache_layers,
    cache_parts,
    is_recurrent,
)
from backend_plugin.host.cache.parts import Part
from backend_plugin.host.current import current_device

# From vLLM 0.35 a layer is described by a config that holds its spec, and before by the spec alone.
HAS_LAYER_CONFIGS = has_symbol("vllm.v1.kv_cache_interface:KVCacheLayerConfig")

if TYPE_CHECKING:
    if HAS_LAYER_CONFIGS:
        from vllm.v1.kv_cache_interface import KVCacheGroup as VllmGroup
        from vllm.v1.kv_cache_interface import KVCacheLayerConfig as LayerDescription
    else:
        from vllm.v1.kv_cache_interface import KVCacheGroupSpec as VllmGroup
        from vllm.v1.kv_cache_interface import KVCacheSpec as LayerDescription


@dataclass(frozen=True)
class CacheGroup:
    block_size: int
    specs: dict[str, KVCacheSpec]  # by layer name


@dataclass(frozen=True)
class CacheCosts:
    """What the cache needs, in bytes."""

    block: int  # for one block of the pool that all groups draw from
    longest_request: int  # for one request of the model's full length


def describe_layers(config: VllmConfig) -> dict[str, "LayerDescription"]:
    """What vLLM's planner wants to know of each layer that owns a cache, by the layer's name."""
    describe = find_symbol(
        "vllm.v1.worker.gpu.attn_utils:get_kv_cache_layer_configs",
        "vllm.v1.worker.gpu.attn_utils:get_kv_cache_spec",
    )
    layers, modules = describe(config), cache_layers(config)
    specs = {name: spec_of(layer) for name, layer in layers.items()}
    parts = {name: cache_parts(modules[name], spec) for name, spec in specs.items()}
    alignment = max((part.dtype.itemsize for own in parts.values() for part in own), default=1)
    for name, spec in specs.items():
        if (chunk_size := attention_chunk_size(modules[name])) % spec.block_size:
            raise UnsupportedError(
                f"attention in chunks of {chunk_size} tokens with blocks of {spec.block_size}",
                "Set --block-size to a divisor of the chunk size.",
            )
        if is_recurrent(spec):
            specs[name] = _sized_for_parts(spec, parts[name], alignment)
    if current_device().capabilities.separate_state_storage:
        specs = _priced_for_separate_storage(config, specs, set(parts.values()))
    if HAS_LAYER_CONFIGS:
        layers = {name: replace(layers[name], spec=spec) for name, spec in specs.items()}
    else:
        layers = specs
    if patch_is_active("kv_planner_draft_groups"):
        for name, spec in layers.items():
            # These releases have no such attribute. `mark_draft_layers` adds it to some layers.
            if getattr(modules[name], "is_draft_layer", False):
                layers[name] = tag_as_draft(spec)
    return layers


def spec_of(layer: "LayerDescription") -> KVCacheSpec:
    return layer.spec if HAS_LAYER_CONFIGS else layer


def _sized_for_parts(spec: MambaSpec, parts: Sequence[Part], alignment: int) -> MambaSpec:
    """Put the layer's declared parts in place of the states that vLLM's own kernels would keep.

    Pages follow each other in memory, so each must be a multiple of `alignment` bytes.
    """
    shapes, dtypes = tuple(part.shape for part in parts), tuple(part.dtype for part in parts)
    exact: MambaSpec = replace(spec, shapes=shapes, dtypes=dtypes, page_size_padded=None)
    page = max(exact.page_size_bytes, spec.page_size_padded or 0)
    page += -page % alignment
    if page == exact.page_size_bytes and spec.page_size_padded is None:
        return exact
    return replace(exact, page_size_padded=page)


def _priced_for_separate_storage(
    config: VllmConfig, specs: dict[str, KVCacheSpec], kinds: set[tuple[Part, ...]]
) -> dict[str, KVCacheSpec]:
    """Charges each page for all the distinct parts, since here parts cannot share memory."""
    if len(kinds) < 2 or _form_one_group(config, specs.values()):
        return specs
    # Some layers may have two equal parts, and then both count.
    counts = reduce(or_, map(Counter, kinds))
    one_of_each = sum(part.nbytes for part in counts.elements())
    page = max(one_of_each, *(spec.page_size_bytes for spec in specs.values()))
    return {name: replace(spec, page_size_padded=page) for name, spec in specs.items()}


def _form_one_group(config: VllmConfig, specs: Collection[KVCacheSpec]) -> bool:
    """Whether vLLM puts all layers in one group, where each gets the bytes of its own shape."""
    if any(map(is_recurrent, specs)):
        return False
    needs = {(type(spec), spec.block_size, getattr(spec, "sliding_window", None)) for spec in specs}
    return len(needs) == 1 or bool(config.scheduler_config.disable_hybrid_kv_cache_manager)


def mark_draft_layers(config: VllmConfig, names: Iterable[str]) -> None:
    """Call once a drafter is loaded, so that vLLM can tell which groups hold its layers."""
    for name in names:
        config.compilation_config.static_forward_context[name].is_draft_layer = True


def tag_as_draft(spec: KVCacheSpec) -> KVCacheSpec:
    """A copy with `is_draft` set, for the releases whose specs have no such field.

    The tag survives pickling. It does not change how layers are grouped, as `==` ignores it.
    """
    tagged = copy.copy(spec)
    object.__setattr__(tagged, "is_draft", True)
    return tagged


def read_group(group: "VllmGroup") -> CacheGroup:
    if gate_is_open("connector_head_counts"):
        return CacheGroup(group.block_size, dict(group.kv_cache_specs))
    spec = group.kv_cache_spec
    from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs  # newer releases lack it

    per_layer = spec.kv_cache_specs if isinstance(spec, UniformTypeKVCacheSpecs) else {}
    return CacheGroup(
        spec.block_size, {name: per_layer.get(name, spec) for name in group.layer_names}
    )


def frees_blocks_behind_window(group: "VllmGroup") -> bool:
    if HAS_LAYER_CONFIGS:
        return group.sliding_window_reach > 0
    from vllm.v1.kv_cache_interface import SlidingWindowSpec

    return any(isinstance(spec, SlidingWindowSpec) for spec in read_group(group).specs.values())


def cache_costs(
    config: VllmConfig,
    layers: dict[str, "LayerDescription"],
    stages: Sequence[dict[str, "LayerDescription"]] = (),
) -> CacheCosts:
    """The costs on the pipeline stage that has `layers`, by the planner's own arithmetic.

    That includes the padding of unequal groups. vLLM forms its groups from the layers of all
    `stages` together.
    """
    if not layers:
        return CacheCosts(block=0, longest_request=0)
    builder = None
    all_layers = {name: layer for stage in stages or [layers] for name, layer in stage.items()}
    if has_symbol("vllm.v1.core.kv_cache_planning"):
        from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
        from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

        builder = get_kv_cache_config_builder(config)
        groups = get_global_kv_cache_groups(config, [all_layers])
    else:
        from vllm.v1.core.kv_cache_utils import get_kv_cache_groups

        groups = get_kv_cache_groups(config, all_layers)
    on_stage = find_symbol(
        "vllm.v1.core.kv_cache_planning:_project_kv_cache_groups_to_worker",
        "vllm.v1.core.kv_cache_utils:_project_kv_cache_groups_to_worker",
    )
    groups = on_stage(groups, layers)
    block_bytes = find_symbol(
        "vllm.v1.core.kv_cache_planning:_pool_bytes_per_block",
        "vllm.v1.core.kv_cache_utils:_pool_bytes_per_block",
    )
    request_bytes = find_symbol(
        "vllm.v1.core.kv_cache_planning:_max_memory_usage_bytes_from_groups",
        "vllm.v1.core.kv_cache_utils:_max_memory_usage_bytes_from_groups",
    )
    return CacheCosts(
        call_with_accepted(block_bytes, vllm_config=config, kv_cache_groups=groups),
        call_with_accepted(
            request_bytes, builder=builder, vllm_config=config, kv_cache_groups=groups
        ),
    )

"""vLLM's KV cache planner, with the same face on every release."""

import copy
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm.config import VllmConfig

from backend_plugin.compat.patching import patch_is_active
from backend_plugin.compat.probes import call_with_accepted, find_symbol, has_symbol
from backend_plugin.host.cache.layers import cache_layers, cache_parts, is_recurrent
from backend_plugin.host.current import current_device

HAS_LAYER_CONFIGS = has_symbol("vllm.v1.kv_cache_interface:KVCacheLayerConfig")


@dataclass(frozen=True)
class CacheGroup:
    block_size: int
    specs: dict[str, Any]  # by layer name


@dataclass(frozen=True)
class CacheCosts:
    """In bytes."""

    block: int  # of the pool that all groups draw from
    longest_request: int


def describe_layers(config: VllmConfig) -> dict[str, Any]:
    """What the planner wants to know of each layer that owns a cache: its spec or its config."""
    describe = find_symbol(
        "vllm.v1.worker.gpu.attn_utils:get_kv_cache_layer_configs",
        "vllm.v1.worker.gpu.attn_utils:get_kv_cache_spec",
    )
    layers = describe(config)
    if current_device().capabilities.separate_state_storage:
        layers = _priced_for_separate_storage(config, layers)
    if patch_is_active("kv_planner_draft_groups"):
        modules = config.compilation_config.static_forward_context
        for name, spec in layers.items():
            if getattr(modules[name], "is_draft_layer", False):
                layers[name] = tag_as_draft(spec)
    return layers


def _priced_for_separate_storage(config: VllmConfig, layers: dict[str, Any]) -> dict[str, Any]:
    """A block that cannot overlay the kinds of cache costs as much as one of each."""
    specs = {name: layer.spec if HAS_LAYER_CONFIGS else layer for name, layer in layers.items()}
    modules = cache_layers(config)
    kinds = {cache_parts(modules[name], spec) for name, spec in specs.items()}
    if len(kinds) < 2 or _form_one_group(config, specs.values()):
        return layers
    parts = {part for kind in kinds for part in kind}
    page = max(sum(part.nbytes for part in parts), *(s.page_size_bytes for s in specs.values()))
    specs = {name: replace(spec, page_size_padded=page) for name, spec in specs.items()}
    if HAS_LAYER_CONFIGS:
        return {name: replace(layers[name], spec=spec) for name, spec in specs.items()}
    return specs


def _form_one_group(config: VllmConfig, specs: Collection[Any]) -> bool:
    """The planner then overlays nothing, and gives each layer the bytes of its own shape."""
    if any(map(is_recurrent, specs)):
        return False
    needs = {(type(spec), spec.block_size, getattr(spec, "sliding_window", None)) for spec in specs}
    return len(needs) == 1 or bool(config.scheduler_config.disable_hybrid_kv_cache_manager)


def mark_draft_layers(config: VllmConfig, names: Iterable[str]) -> None:
    """Call once a drafter is loaded, so that the planner can tell its cache groups."""
    for name in names:
        config.compilation_config.static_forward_context[name].is_draft_layer = True


def tag_as_draft(spec: Any) -> Any:
    """For specs that have no such field. The tag survives pickling, and no comparison sees it."""
    tagged = copy.copy(spec)
    object.__setattr__(tagged, "is_draft", True)
    return tagged


def read_group(group: Any) -> CacheGroup:
    if patch_is_active("connector_head_counts"):
        return CacheGroup(group.block_size, dict(group.kv_cache_specs))
    spec = group.kv_cache_spec
    per_layer = getattr(spec, "kv_cache_specs", {})
    return CacheGroup(
        spec.block_size, {name: per_layer.get(name, spec) for name in group.layer_names}
    )


def frees_blocks_behind_window(group: Any) -> bool:
    if HAS_LAYER_CONFIGS:
        return group.sliding_window_reach > 0
    from vllm.v1.kv_cache_interface import SlidingWindowSpec

    return any(isinstance(spec, SlidingWindowSpec) for spec in read_group(group).specs.values())


def cache_costs(
    config: VllmConfig, layers: dict[str, Any], stages: Sequence[dict[str, Any]] = ()
) -> CacheCosts:
    """By the planner's own arithmetic, which includes the padding of unequal groups.

    It forms the groups from all pipeline `stages`, of which `layers` is one.
    """
    builder, everywhere = (
        None,
        {name: x for stage in stages or [layers] for name, x in stage.items()},
    )
    if has_symbol("vllm.v1.core.kv_cache_planning"):
        from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
        from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

        builder = get_kv_cache_config_builder(config)
        groups = get_global_kv_cache_groups(config, [everywhere])
    else:
        from vllm.v1.core.kv_cache_utils import get_kv_cache_groups

        groups = get_kv_cache_groups(config, everywhere)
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

"""Decides how many bytes the KV cache gets."""

import os

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_world_group

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import logger, warn_once
from backend_plugin.core.memory import (
    CacheDemand,
    Memory,
    cache_budget,
    format_bytes,
    pool_demands,
    require_one_request_fits,
    require_room_for_cache,
    require_room_for_steps,
)
from backend_plugin.host.cache.planner import CacheCosts, cache_costs, describe_layers
from backend_plugin.host.current import current_device
from backend_plugin.host.parallel.process_groups import gather
from backend_plugin.host.parallel.shared_machine import pool_needs
from backend_plugin.host.sizing.step_memory import activation_bytes, media_bytes

_FIT_TO_MEMORY = -1  # as --max-model-len
_CPU_BUILDS_VARIABLE = "VLLM_CPU_KVCACHE_SPACE"


def cache_demand(
    config: VllmConfig, model: nn.Module, costs: CacheCosts, drafter: nn.Module | None = None
) -> CacheDemand:
    # vLLM's block pool keeps one block that it never gives to a request.
    return CacheDemand(
        one_request=costs.longest_request + costs.block,
        all_requests=costs.longest_request * config.scheduler_config.max_num_seqs + costs.block,
        activations=activation_bytes(config, model, drafter, current_device()),
        images=media_bytes(config, model, current_device()),
    )


def choose_cache_bytes(
    config: VllmConfig, model: nn.Module, device: Device, drafter: nn.Module | None = None
) -> int:
    """The size of this rank's KV cache. Ranks that share a machine's memory divide it."""
    layers = describe_layers(config)
    costs = cache_costs(config, layers, gather(layers, get_pp_group()))
    own = cache_demand(config, model, costs, drafter)
    logger.info("%s is set aside for activations.", format_bytes(own.activations))
    needs, memory = pool_needs(
        (own, costs.block), device.memory(), config, device, get_world_group()
    )
    return size_cache(config, device, memory, needs, costs)


def size_cache(
    config: VllmConfig,
    device: Device,
    memory: Memory,
    needs: list[tuple[CacheDemand, int]],
    costs: CacheCosts,
    checks_length: bool = True,
) -> int:
    """The size of one rank's KV cache. The worker and `doctor` both use this rule.

    `memory` is measured with the weights loaded. For each rank that shares that memory, `needs`
    holds the rank's demand and the size of one of its blocks in bytes.
    """
    cache = config.cache_config
    demand, block = pool_demands([one for one, _ in needs]), sum(size for _, size in needs)
    if not block:  # a text encoder has no cache
        require_room_for_steps(memory, demand)
        return 0
    from_variable = _bytes_from_variable(device)
    if from_variable and (cache.num_gpu_blocks_override or cache.kv_cache_memory_bytes):
        warn_once(f"{_CPU_BUILDS_VARIABLE} has no effect, because a flag sizes the KV cache.")
    if (blocks := cache.num_gpu_blocks_override) is not None:
        require_room_for_cache(blocks * block, "--num-gpu-blocks-override", memory, demand)
        return blocks * costs.block
    if size := cache.kv_cache_memory_bytes:
        require_room_for_cache(size * len(needs), "--kv-cache-memory-bytes", memory, demand)
        return size
    if from_variable:
        require_room_for_cache(from_variable * len(needs), _CPU_BUILDS_VARIABLE, memory, demand)
        return from_variable
    # On older releases the default is a number, so a user who gives that number is not noticed.
    chosen = cache.gpu_memory_utilization != type(cache).gpu_memory_utilization
    size = cache_budget(
        memory,
        demand,
        utilization=cache.gpu_memory_utilization if chosen else None,
        shared=device.capabilities.shares_host_memory,
    )
    if checks_length and (has_fixed_length(config) or size <= 0):
        require_one_request_fits(size, demand, config.model_config.max_model_len)
    # All ranks must hold the same number of blocks, so each gets a share in proportion to the size
    # of its block.
    return size * costs.block // block


def is_size_given(config: VllmConfig) -> bool:
    """Whether the user has set each rank's size."""
    cache = config.cache_config
    by_flag = cache.num_gpu_blocks_override or cache.kv_cache_memory_bytes
    return bool(by_flag or _bytes_from_variable(current_device()))


def has_fixed_length(config: VllmConfig) -> bool:
    """Otherwise vLLM lowers --max-model-len to what the cache holds."""
    return config.model_config.original_max_model_len != _FIT_TO_MEMORY


def _bytes_from_variable(device: Device) -> int:
    """The size of each rank's cache, as vLLM's CPU build reads it, or 0 if none is given."""
    if not device.capabilities.shares_host_memory:
        return 0
    text = os.environ.get(_CPU_BUILDS_VARIABLE, "").strip() or "0"
    if not (text.isdecimal() and len(text) < 10):
        raise PluginError(f"{_CPU_BUILDS_VARIABLE} must be a whole number of GiB, not {text!r}.")
    return int(text) * 2**30

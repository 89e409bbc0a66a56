"""Decides how many bytes the KV cache gets."""

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_world_group
from vllm.model_executor.layers.linear import LinearBase

from backend_plugin.core.device import Device
from backend_plugin.core.memory import (
    CacheDemand,
    cache_budget,
    pool_demands,
    require_one_request_fits,
    require_room_for_cache,
)
from backend_plugin.host.cache_planner import CacheCosts, cache_costs, describe_layers
from backend_plugin.host.neighbours import pool_needs
from backend_plugin.host.process_groups import gather
from backend_plugin.runner.sampling.prompt_logprobs import LOGIT_ROWS_AT_ONCE

# Live at once, at most: copies of the widest layer's output, and float32 copies of the logits.
_ACTIVATION_COPIES = 4
_LOGIT_COPIES = 5
_EXPERT_SCRATCH_BYTES = 128 * 2**20
_FIT_TO_MEMORY = -1  # as --max-model-len


def cache_demand(config: VllmConfig, model: nn.Module, costs: CacheCosts) -> CacheDemand:
    # The pool keeps one block aside.
    return CacheDemand(
        one_request=costs.longest_request + costs.block,
        all_requests=costs.longest_request * config.scheduler_config.max_num_seqs + costs.block,
        activations=_activation_bytes(config, model),
    )


def choose_cache_bytes(config: VllmConfig, model: nn.Module, device: Device) -> int:
    """This rank's. Ranks that share a memory are checked together, and divide it."""
    cache, layers = config.cache_config, describe_layers(config)
    costs = cache_costs(config, layers, gather(layers, get_pp_group()))
    own = cache_demand(config, model, costs)
    needs, memory = pool_needs((own, costs.block), device.memory(), device, get_world_group())
    demand, block = pool_demands([one for one, _ in needs]), sum(size for _, size in needs)
    if (blocks := cache.num_gpu_blocks_override) is not None:
        require_room_for_cache(blocks * block, "--num-gpu-blocks-override", memory, demand)
        return blocks * costs.block
    if size := cache.kv_cache_memory_bytes:
        require_room_for_cache(size * len(needs), "--kv-cache-memory-bytes", memory, demand)
        return size
    # Older releases default to a number, which then cannot be told from the user's.
    chosen = cache.gpu_memory_utilization != type(cache).gpu_memory_utilization
    size = cache_budget(
        memory,
        demand,
        utilization=cache.gpu_memory_utilization if chosen else None,
        shared=device.capabilities.shares_host_memory,
    )
    if config.model_config.original_max_model_len != _FIT_TO_MEMORY or size <= 0:
        require_one_request_fits(size, demand, config.model_config.max_model_len)
    # Every rank holds the same blocks, so a share of any other size would be partly wasted.
    return size * costs.block // block


def _activation_bytes(config: VllmConfig, model: nn.Module) -> int:
    """An estimate. Measuring takes a full step, which is minutes for a large model on a CPU."""
    scheduler, model_config = config.scheduler_config, config.model_config
    widths = [layer.output_size for layer in model.modules() if isinstance(layer, LinearBase)]
    widest = max(widths, default=8 * model_config.get_hidden_size())
    layers = scheduler.max_num_batched_tokens * widest * model_config.dtype.itemsize
    logits = max(scheduler.max_num_seqs, LOGIT_ROWS_AT_ONCE) * model_config.get_vocab_size() * 4
    experts = _EXPERT_SCRATCH_BYTES if model_config.is_moe else 0
    return _ACTIVATION_COPIES * layers + _LOGIT_COPIES * logits + experts

"""For `doctor`: finds from a model's config whether it runs, and how much memory it needs."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm import platforms
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.utils import get_model_cls, initialize_model
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

from backend_plugin.compat.patching import rebound
from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import warn_once
from backend_plugin.core.memory import (
    CacheDemand,
    Memory,
    format_bytes,
    require_one_request_fits,
    require_room_for_weights,
)
from backend_plugin.host.attention import PluginAttentionBackend
from backend_plugin.host.cache.layers import refuse_foreign_layers
from backend_plugin.host.cache.planner import CacheCosts, cache_costs, describe_layers
from backend_plugin.host.current import current_device
from backend_plugin.host.gguf.loader import gguf_loader
from backend_plugin.host.layers.registry import register_layers
from backend_plugin.host.model.loading import refuse_split_groups
from backend_plugin.host.model.weight_sizes import WeightSizes, weight_sizes
from backend_plugin.host.model.weight_usage import TokenReads, weight_usage
from backend_plugin.host.parallel.process_groups import start_process_groups, stop_process_groups
from backend_plugin.host.sizing.cache_size import (
    cache_demand,
    has_fixed_length,
    is_size_given,
    size_cache,
)
from backend_plugin.host.sizing.decode_speed import estimate_decode_speed
from backend_plugin.host.sizing.threads import budget_of_rank, describe_rank
from backend_plugin.settings import Options

_Measures = tuple[WeightSizes, CacheDemand, CacheCosts, TokenReads]


@dataclass(frozen=True)
class ModelEstimate:
    config: VllmConfig
    rank: dict[str, str | int]  # the first rank's device, CPUs and threads, as its log shows them
    ranks: int
    weights: WeightSizes
    demand: CacheDemand
    costs: CacheCosts
    reads: TokenReads

    def facts(self) -> dict[str, str | int]:
        model, scheduler = self.config.model_config, self.config.scheduler_config
        return {
            "architecture": model.architecture,
            "dtype": str(model.dtype).removeprefix("torch."),
            "max_model_len": model.max_model_len,
            "max_num_batched_tokens": scheduler.max_num_batched_tokens,
            "max_num_seqs": scheduler.max_num_seqs,
            "weights_bytes": self.weights.loaded,
            "activations_bytes": self.demand.activations,
            "cache_for_one_request_bytes": self.demand.one_request,
        }

    def speed(self) -> dict[str, float]:
        """Empty unless a decoder-only model generates text on the CPUs. It takes a few seconds."""
        model, device = self.config.model_config, current_device()
        is_decoder = model.runner_type == "generate" and not model.is_encoder_decoder
        if not is_decoder or not device.capabilities.shares_host_memory:
            return {}
        speed = estimate_decode_speed(device, int(self.rank["threads"]), model, self.reads)
        return {
            "read_bytes_per_second": round(speed.bytes_per_second),
            "decode_tokens_per_second": float(f"{speed.tokens_per_second:.2g}"),
        }

    def cache_bytes(self) -> int:
        """What the engine would give the KV cache. Raises what it would if there is no room."""
        size = self.cache_budget()
        if self.costs.block and (has_fixed_length(self.config) or size <= 0):
            length = self.config.model_config.max_model_len
            if not is_size_given(self.config):
                require_one_request_fits(size, self.demand, length)
            elif size * self.ranks < self.demand.one_request:
                raise PluginError(
                    f"One request of {length} tokens needs {format_bytes(self.demand.one_request)} "
                    f"of KV cache, but the size that is set gives {format_bytes(size)}. Raise it, "
                    "leave it out, or lower --max-model-len."
                )
        return size

    def cache_budget(self) -> int:
        """The same size, even if it is too small for one request."""
        device = current_device()
        memory = device.memory()
        # This process stands in for the engine. The API server beside it takes about as much.
        server = memory.own if device.capabilities.shares_host_memory else 0
        memory = replace(memory, free=max(0, memory.free - server))
        require_room_for_weights(self.weights.loading, memory)
        loaded = Memory(
            memory.total, memory.free - self.weights.loaded, memory.own + self.weights.loaded
        )
        return size_cache(
            self.config,
            device,
            loaded,
            [(self.demand, self.costs.block)],
            self.costs,
            checks_length=False,
        )


class _PlaceholderValues(TorchFunctionMode):
    """Lets a constructor read floats from a tensor that has no data, as it does for ALiBi's slopes.

    Floats decide no shape, so any value will do.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_read = func in (torch.Tensor.tolist, torch.Tensor.item, torch.Tensor.cpu)
        if is_read and args[0].is_meta and args[0].is_floating_point():
            return func(torch.ones_like(args[0], device="cpu"))
        return func(*args, **(kwargs or {}))


def estimate_arguments(arguments: AsyncEngineArgs) -> ModelEstimate:
    """Build the model without weights. Raises the error that `vllm serve` would stop with."""
    # vLLM writes into its arguments and their sections, and these may be estimated again.
    arguments = copy.deepcopy(arguments)
    with refusals_of(arguments.model):
        config, device = (
            arguments.create_engine_config(UsageContext.OPENAI_API_SERVER),
            current_device(),
        )
        budget = budget_of_rank(
            config.parallel_config, Options.parse(config.additional_config), device
        )
        tensor_ranks = config.parallel_config.tensor_parallel_size
        ranks = config.parallel_config.world_size
        _reduce_to_one_rank(config)
        measured = _measure_on_one_rank(config, tensor_ranks)
        return ModelEstimate(config, describe_rank(budget, device), ranks, *measured)


@contextmanager
def refusals_of(name: str) -> Iterator[None]:
    """Turn whatever vLLM raises about a model into a PluginError."""
    try:
        yield
    except PluginError:
        raise
    except Exception as error:
        raise PluginError(f"vLLM cannot use {name}: {type(error).__name__}: {error}") from error


def _reduce_to_one_rank(config: VllmConfig) -> None:
    parallel, speculation = config.parallel_config, config.speculative_config
    if parallel.world_size > 1:
        warn_once("The memory is that of the whole model on one rank. Each further rank adds some.")
        parallel.tensor_parallel_size = parallel.pipeline_parallel_size = 1
        parallel.world_size = parallel.nnodes = 1
    if speculation is not None and speculation.method != "ngram":
        warn_once("The drafter's own weights and cache are not counted.")


def _measure_on_one_rank(config: VllmConfig, tensor_ranks: int) -> _Measures:
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        start_process_groups(config, 0, 0, f"file://{folder}/rendezvous")
        try:
            with rebound("dry_run_rope_cache", rotary_embedding, _ROPE_DICT={}):
                return _measure(config, tensor_ranks)
        finally:
            stop_process_groups()


def _measure(config: VllmConfig, tensor_ranks: int) -> _Measures:
    model_config = config.model_config
    register_layers(model_config)
    # The model's module is imported first, or its global tensors would be left without data.
    model_class = get_model_cls(model_config)
    with set_default_torch_dtype(model_config.dtype), torch.device("meta"), _PlaceholderValues():
        model = initialize_model(config, model_class=model_class)
    refuse_foreign_layers(config)
    refuse_split_groups(model, tensor_ranks)
    platforms.current_platform.update_block_size_for_backend(config)
    layers = describe_layers(config)
    layouts = [layout.name for layout in PluginAttentionBackend.supported_kv_cache_layouts()]
    resolve_kv_cache_layout(config, [layouts], list(layers.values()))
    costs = cache_costs(config, layers)
    # Before a GGUF file's loader takes the layers over, while they still show their shapes.
    usage = weight_usage(model, model_config)
    if gguf := gguf_loader(config, model_config, current_device()):
        gguf.take_over_layers(model)
    weights = weight_sizes(model, model_config, config.load_config, gguf)
    return weights, cache_demand(config, model, costs), costs, usage.reads(weights.loaded)

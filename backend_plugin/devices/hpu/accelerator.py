"""The patches that make `torch.accelerator` work beside Intel's bridge."""

from collections.abc import Callable
from typing import Any

from backend_plugin.core.gates import ALWAYS, symbol_missing
from backend_plugin.core.patch import Patch, Replacement
from backend_plugin.devices.hpu.vendor import Bridge

_VLLM = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm"


def accelerator_patches(bridge: Bridge) -> tuple[Patch, ...]:
    # torch's other memory functions, such as `max_memory_allocated`, all call `memory_stats`.
    answers: dict[str, Callable[[], object]] = {
        "torch.accelerator.memory:empty_cache": lambda: None,  # the bridge keeps its whole pool
        "torch.accelerator.memory:get_memory_info": bridge.free_and_total_memory,
        "torch.accelerator.memory:memory_stats": bridge.memory_statistics,
        "torch.accelerator.memory:reset_accumulated_memory_stats": bridge.reset_accumulated_memory,
        "torch.accelerator.memory:reset_peak_memory_stats": bridge.reset_peak_memory,
        "torch.accelerator:synchronize": bridge.synchronize,
    }
    calls = Patch(
        name="gaudi_accelerator_calls",
        reason=(
            "vLLM calls torch.accelerator as it loads a model and as it shuts down. On a Gaudi, "
            "torch's memory functions and its synchronize raise an error, because Intel's bridge "
            "lacks the interfaces behind them. We answer them from the bridge's own functions."
        ),
        remove_when="the bridge has a c10::DeviceAllocator, and can synchronize through torch.",
        upstream=f"{_VLLM}/model_executor/model_loader/base_loader.py",
        gate=ALWAYS,
        replacements=tuple(_answered_by(target, answer) for target, answer in answers.items()),
    )
    return calls, _HOST_CACHE


def _answered_by(target: str, answer: Callable[[], object]) -> Replacement:
    """Each target takes at most a device's index, which can only mean the process's one card."""

    def replacement(*index: object, **named_index: object) -> object:
        return answer()

    return Replacement(target, ("*",), lambda original: replacement)


def _without_host_cache(clean_up: Callable[..., None]) -> Callable[..., None]:
    def replacement(*arguments: Any, **named: Any) -> None:
        try:
            clean_up(*arguments, **named)
        except AttributeError as error:
            if error.name != "empty_host_cache":
                raise

    return replacement


_HOST_CACHE = Patch(
    name="gaudi_shutdown_on_older_torch",
    reason=(
        "The last thing that vLLM does at shutdown is to call torch.accelerator.empty_host_cache. "
        "Intel's torch is older than the one that vLLM pins, and may lack that function."
    ),
    remove_when="every supported Gaudi release has a torch with empty_host_cache.",
    upstream=f"{_VLLM}/distributed/parallel_state.py",
    gate=symbol_missing("torch.accelerator:empty_host_cache"),
    replacements=(
        Replacement(
            "vllm.distributed.parallel_state:cleanup_dist_env_and_memory",
            ("*",),
            _without_host_cache,
        ),
    ),
)

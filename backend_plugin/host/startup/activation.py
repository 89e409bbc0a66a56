"""Readies a vLLM process (server, engine core or worker) for our platform."""

import ctypes
import os
from functools import cache

from backend_plugin.compat.patching import REGISTRY, declared_patches
from backend_plugin.compat.support import require_usable_vllm
from backend_plugin.core.errors import PluginError
from backend_plugin.core.imports import import_class
from backend_plugin.core.log import warn_once
from backend_plugin.settings import Variables
from backend_plugin.system.affinity import undo_openmp_pinning

_OMP_PAUSE_HARD = 2


@cache
def activate_platform(platform_path: str) -> None:
    require_usable_vllm()
    from vllm import platforms

    from backend_plugin.host.quantization.on_load import register_roundings

    platform_class = import_class(platform_path)
    if not isinstance(platforms.current_platform, platform_class):
        active = type(platforms.current_platform).__name__
        forced = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
        raise PluginError(
            f"vLLM chose {active} over vllm-backend-plugin's {platform_class.__name__}. "
            + (
                "VLLM_TARGET_DEVICE=cpu bypasses platform plugins: unset it."
                if forced
                else "Import the plugin's platform only after vLLM has chosen one."
            )
            + " To serve without the plugin, set VLLM_PLUGINS to an empty string."
        )
    for name in Variables.misspelt():
        warn_once(f"{name} is not a variable of vllm-backend-plugin, and has no effect.")
    REGISTRY.apply([*declared_patches(), *platform_class.plugin_device().patches])
    _register_native_llama()
    register_roundings()
    undo_openmp_pinning()
    _make_forks_safe()


def let_vllm_choose() -> object:
    """Call this before importing a platform: vLLM would ask for it while it is half imported."""
    from vllm import platforms

    return platforms.current_platform


def _register_native_llama() -> None:
    """vLLM's Transformers backend spends twice the time in Python, and bypasses our RoPE op."""
    from vllm.model_executor.models.registry import ModelRegistry

    entry = ModelRegistry.models["LlamaForCausalLM"]
    # Another plugin's choice stands.
    if getattr(entry, "module_name", None) == "vllm.model_executor.models.transformers":
        # Registering over an entry would log a warning.
        del ModelRegistry.models["LlamaForCausalLM"]
        ModelRegistry.register_model(
            "LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM"
        )


def _make_forks_safe() -> None:
    """vLLM forks its engine. A child that inherits a used OpenMP pool waits on it for ever."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_HARD))
    else:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

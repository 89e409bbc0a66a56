"""Readies a vLLM process (server, engine core or worker) for our platform."""

import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from backend_plugin.compat.gates import GATES
from backend_plugin.compat.patching import REGISTRY, declared_patches
from backend_plugin.compat.support import require_usable_vllm
from backend_plugin.core.errors import PluginError
from backend_plugin.core.gates import NamedGate
from backend_plugin.core.imports import import_class
from backend_plugin.core.log import warn_once
from backend_plugin.core.patch import Patch
from backend_plugin.host.startup.quiet import prevent_background_builds
from backend_plugin.settings import Variables
from backend_plugin.system.affinity import undo_openmp_pinning
from backend_plugin.system.forks import make_forks_safe

if TYPE_CHECKING:
    from backend_plugin.core.device import Device


@cache
def activate_platform(platform_path: str) -> None:
    require_usable_vllm()
    prevent_background_builds()
    _hide_clone_from_children()
    from vllm import platforms

    from backend_plugin.host.quantization.on_load import register_roundings
    from backend_plugin.host.startup.cpu_torch import ignore_accelerator_caches
    from backend_plugin.host.startup.engine_fork import fork_engine_of_server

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
    REGISTRY.apply(declarations_for(platform_class.plugin_device()))
    register_roundings()
    ignore_accelerator_caches()
    # These two cannot wait for a worker, because they protect what a worker inherits.
    undo_openmp_pinning()
    make_forks_safe()
    fork_engine_of_server(platform_class.plugin_device())


def _hide_clone_from_children() -> None:
    """vLLM inspects a model with `python -m`, which imports from the current folder first.

    In a clone of this repository, that would find the unbuilt source and not the installed plugin.
    """
    source, installed = Path("backend_plugin"), Path(__file__).parents[2]
    if os.path.isfile(source / "__init__.py") and not source.samefile(installed):
        os.environ.setdefault("PYTHONSAFEPATH", "1")


def declarations_for(device: "Device") -> list[Patch | NamedGate]:
    """The plugin's patches and named gates, and then the device's own."""
    # A device from another package need not have `gates`.
    return [*declared_patches(), *GATES, *device.patches, *getattr(device, "gates", ())]


def let_vllm_choose() -> object:
    """Have vLLM settle on its platform. Call this before importing one of our platform classes.

    Otherwise that import would make vLLM choose, and vLLM would ask for the half-imported class.
    """
    from vllm import platforms

    return platforms.current_platform

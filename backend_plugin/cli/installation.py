"""Finds out what is installed and whether it loads, for `doctor` and `selftest`."""

import os
import platform
from collections.abc import Generator, Iterator
from functools import partial
from importlib import import_module, metadata
from typing import TYPE_CHECKING

from backend_plugin import activate
from backend_plugin.cli.isolation import Report, run_isolated
from backend_plugin.compat.support import require_usable_vllm
from backend_plugin.core.errors import PluginError
from backend_plugin.devices.catalog import choose_device, device_names, find_device
from backend_plugin.settings import Variables

if TYPE_CHECKING:
    from backend_plugin.host.platform import PluginPlatform

IMPORTING_TORCH = "importing torch"
STEPS_ASIDE = (
    "vLLM has an accelerator of its own here, so the plugin steps aside. "
    "Set BACKEND_PLUGIN_DEVICE to use it anyway."
)

_PACKAGES = ("vllm-backend-plugin", "vllm", "torch", "transformers")
_ENTRY_POINT_GROUPS = ("vllm.platform_plugins", "vllm.general_plugins")
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def installed_versions() -> dict[str, str | None]:
    """The packages' versions, read from their metadata so that nothing is imported."""
    versions = {name: _installed_version(name) for name in (*_PACKAGES, *_torch_backends())}
    return {"python": platform.python_version(), **versions}


def load_platform(report: Report) -> Generator[str, None, "type[PluginPlatform] | None"]:
    """Do what vLLM's start-up does, and yield the name of each stage before it.

    Returns the platform class, or None if the plugin leaves this machine to vLLM.
    """
    yield "looking for the plugin"
    _check_entry_points()
    require_usable_vllm()
    yield IMPORTING_TORCH
    import_module("torch")
    yield "choosing a device"
    entry = choose_device()
    if entry is None:
        return None
    report.device = {"name": entry.name}
    _check_torchvision()
    _check_other_platforms()
    yield f"loading the {entry.name} device"
    activate()
    platform_class = entry.load_platform()
    report.device.update(platform_class.plugin_device().describe())
    return platform_class


def diagnose_vendors() -> list[str]:
    """The problems in the vendor's software of each device that is named or detected."""
    findings = []
    for name in device_names():
        findings += run_isolated(partial(_diagnose, name), Report())[0].problems
    return findings


def blame_torch_backends() -> list[str]:
    """Call this if `import torch` has failed. It finds out whether a vendor's package is why."""
    backends = _torch_backends()
    if not backends or run_isolated(_import_torch_alone, Report())[1]:
        return []
    return [
        f"torch itself is sound. It fails on loading {' or '.join(backends)}, as it does at every "
        f"import. Repair or uninstall that or, to serve without it, set {_AUTOLOAD}=0."
    ]


def _diagnose(name: str, report: Report) -> Iterator[str]:
    yield f"diagnosing the {name} device"
    entry = find_device(name)
    named = name == (Variables.read().device or "").lower()
    if entry.diagnose and (named or entry.is_detected()):
        report.problems += entry.diagnose()


def _import_torch_alone(report: Report) -> Iterator[str]:
    yield f"{IMPORTING_TORCH} without its backends"
    os.environ[_AUTOLOAD] = "0"
    import_module("torch")


def _torch_backends() -> list[str]:
    points = metadata.entry_points(group="torch.backends")
    return sorted({point.dist.name for point in points if point.dist})


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _check_torchvision() -> None:
    """vLLM can serve text without it, but not beside one that is built for another torch."""
    if (version := _installed_version("torchvision")) is None:
        return
    try:
        import_module("torchvision")
    except Exception as error:
        raise PluginError(
            f"torchvision {version} does not load beside torch {_installed_version('torch')} "
            f"({error}). Install the build of it that matches this torch, or uninstall it."
        ) from error


def _check_other_platforms() -> None:
    """A vendor's image has the vendor's own plugin, and vLLM stops if two claim the machine."""
    allowed = os.environ.get("VLLM_PLUGINS")
    for point in metadata.entry_points(group=_ENTRY_POINT_GROUPS[0]):
        is_hidden = allowed is not None and point.name not in allowed.split(",")
        if point.name != "backend_plugin" and not is_hidden and _claims_machine(point):
            package = point.dist.name if point.dist else point.module
            raise PluginError(
                f"The platform plugin {point.name} also claims this machine, and vLLM takes only "
                f"one. Set VLLM_PLUGINS=backend_plugin, or uninstall {package}."
            )


def _claims_machine(point: metadata.EntryPoint) -> bool:
    try:
        return point.load()() is not None
    except Exception:  # vLLM, too, passes over a plugin that fails
        return False


def _check_entry_points() -> None:
    for group in _ENTRY_POINT_GROUPS:
        if "backend_plugin" not in metadata.entry_points(group=group).names:
            raise PluginError(f"vLLM cannot find the plugin in {group}. Install it with pip.")
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "backend_plugin" not in allowed.split(","):
        raise PluginError("VLLM_PLUGINS hides the plugin. Unset it, or add backend_plugin to it.")

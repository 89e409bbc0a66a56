"""The devices, and the choice among them. Importing this loads none of them."""

from collections.abc import Callable
from dataclasses import dataclass

from backend_plugin.core.errors import PluginError
from backend_plugin.host.detection import vllm_has_own_accelerator
from backend_plugin.settings import Variables


@dataclass(frozen=True)
class DeviceEntry:
    name: str
    platform: str  # the platform class's import path
    detect: Callable[[], bool]


# Detection takes the first that answers yes.
DEVICES = (
    DeviceEntry(
        "cpu",
        "backend_plugin.devices.cpu.platform.CpuPlatform",
        lambda: not vllm_has_own_accelerator(),
    ),
    DeviceEntry(
        "reference", "backend_plugin.devices.reference.platform.ReferencePlatform", lambda: False
    ),
)


def choose_device() -> DeviceEntry | None:
    """The device that the user named or that we detect. None leaves the machine to vLLM."""
    name = Variables.read().device
    if name is None:
        return next((entry for entry in DEVICES if entry.detect()), None)
    for entry in DEVICES:
        if entry.name == name.lower():
            return entry
    raise PluginError(
        f"BACKEND_PLUGIN_DEVICE={name} names no device. Unset it, or use one of: "
        f"{', '.join(entry.name for entry in DEVICES)}."
    )

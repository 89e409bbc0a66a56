"""The devices, and the choice among them. Importing this loads none of them, nor torch."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from backend_plugin.core.errors import PluginError
from backend_plugin.core.imports import import_class
from backend_plugin.devices.hpu import vendor as gaudi
from backend_plugin.devices.npu import vendor as ascend
from backend_plugin.host.startup.detection import vllm_has_own_accelerator
from backend_plugin.settings import Variables

ENTRY_POINT_GROUP = "backend_plugin.devices"
_WAY_OUT = "or set BACKEND_PLUGIN_DEVICE to another device"


@dataclass(frozen=True)
class DeviceEntry:
    name: str
    platform: str  # the platform class's import path
    detect: Callable[[], bool]
    # What is wrong with the vendor's software, each with its way out. It must not import torch.
    diagnose: Callable[[], list[str]] | None = None

    def load_platform(self) -> Any:
        platform = import_class(self.platform)
        if not (isinstance(platform, type) and hasattr(platform, "plugin_device")):
            raise PluginError(
                f"The {self.name} device's platform, {self.platform}, is not a subclass of "
                f"PluginPlatform. Repair its package, {_WAY_OUT}."
            )
        return platform

    def is_detected(self) -> bool:
        try:
            return self.detect()
        except PluginError:
            raise
        except Exception as error:
            raise PluginError(
                f"The {self.name} device's detector failed: {type(error).__name__}: {error}. "
                f"Repair its package, {_WAY_OUT}."
            ) from error


# Detection takes the first that answers yes, after any device from another package.
DEVICES = (
    DeviceEntry(
        "npu", "backend_plugin.devices.npu.platform.NpuPlatform", ascend.detect, ascend.diagnose
    ),
    DeviceEntry(
        "hpu", "backend_plugin.devices.hpu.platform.HpuPlatform", gaudi.detect, gaudi.diagnose
    ),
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
    if name is not None:
        if name.lower() not in (names := device_names()):
            raise PluginError(
                f"BACKEND_PLUGIN_DEVICE={name} names no device. Unset it, or use one of: "
                f"{', '.join(names)}."
            )
        return find_device(name.lower())
    outside = [find_device(name) for name in sorted(_entry_points())]
    detected = [entry for entry in outside if entry.is_detected()]
    if len(detected) > 1:
        raise PluginError(
            f"Several devices are detected: {', '.join(entry.name for entry in detected)}. "
            "Set BACKEND_PLUGIN_DEVICE to one of them."
        )
    return detected[0] if detected else next((e for e in DEVICES if e.is_detected()), None)


def device_names() -> list[str]:
    return list(dict.fromkeys([*sorted(_entry_points()), *(entry.name for entry in DEVICES)]))


def find_device(name: str) -> DeviceEntry:
    """`name` is one of `device_names`. No other is loaded, so a broken one can be passed over."""
    built_in = [entry for entry in DEVICES if entry.name == name]
    points = _entry_points().get(name, [])
    if len(built_in) + len(points) > 1:
        owners = ["vllm-backend-plugin"] * len(built_in) + sorted(map(_owner, points))
        raise PluginError(
            f"{' and '.join(owners)} each register a device named {name}. Rename or uninstall "
            f"one, {_WAY_OUT}."
        )
    return built_in[0] if built_in else _load(name, points[0])


def _entry_points() -> dict[str, list[metadata.EntryPoint]]:
    by_name: dict[str, list[metadata.EntryPoint]] = {}
    for point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        by_name.setdefault(point.name.lower(), []).append(point)
    return by_name


def _owner(point: metadata.EntryPoint) -> str:
    return point.dist.name if point.dist else point.value


def _load(name: str, point: metadata.EntryPoint) -> DeviceEntry:
    def broken(fault: str) -> PluginError:
        return PluginError(
            f"{_owner(point)} registers the device {name} as {point.value}, which {fault}. "
            f"Repair or uninstall it, {_WAY_OUT}."
        )

    try:
        entry = point.load()
    except Exception as error:
        raise broken(f"cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(entry, DeviceEntry):
        raise broken(f"is a {type(entry).__name__}, not a DeviceEntry")
    if entry.name != name:
        raise broken(f"has the name {entry.name!r}, not {name!r}")
    return entry

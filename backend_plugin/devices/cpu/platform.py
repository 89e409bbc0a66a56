"""The CPU device's platform."""

from backend_plugin.core.device import Device
from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.host.current import RAY_CPU
from backend_plugin.host.platform import PluginPlatform


class CpuPlatform(PluginPlatform):
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    ray_device_key = RAY_CPU

    @classmethod
    def create_device(cls) -> Device:
        return CpuDevice()

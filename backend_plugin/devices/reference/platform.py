"""The reference device's platform."""

import torch

from backend_plugin.core.device import Device
from backend_plugin.devices.reference.device import ReferenceDevice
from backend_plugin.host.current import RAY_CPU
from backend_plugin.host.platform import PluginPlatform
from backend_plugin.settings import Variables

_TORCH_DEVICE = torch.device(Variables.read().reference_torch_device)


class ReferencePlatform(PluginPlatform):
    device_name = device_type = _TORCH_DEVICE.type
    dispatch_key = _TORCH_DEVICE.type.upper()
    ray_device_key = RAY_CPU if _TORCH_DEVICE.type == "cpu" else ""

    @classmethod
    def create_device(cls) -> Device:
        return ReferenceDevice(_TORCH_DEVICE)

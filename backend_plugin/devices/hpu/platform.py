"""The Gaudi device's platform."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from backend_plugin.core.device import Device
from backend_plugin.devices.hpu import vendor
from backend_plugin.devices.hpu.device import HpuDevice
from backend_plugin.host.platform import PluginPlatform

# Not through torch.device, so that a missing stack is reported by the device's constructor.
_DEVICE_TYPE = vendor.TORCH_DEVICE.partition(":")[0]


class HpuPlatform(PluginPlatform):
    device_name = device_type = _DEVICE_TYPE
    dispatch_key = _DEVICE_TYPE.upper()
    dist_backend = vendor.COLLECTIVE_BACKEND
    device_control_env_var = vendor.VISIBLE_MODULES
    ray_device_key = "HPU"
    ray_noset_device_env_vars = [f"RAY_EXPERIMENTAL_NOSET_{vendor.VISIBLE_MODULES}"]  # noqa: RUF012
    worker_class = "backend_plugin.devices.hpu.worker.HpuWorker"
    attention_backend_class = "backend_plugin.devices.hpu.backend.HpuAttentionBackend"

    @classmethod
    def create_device(cls) -> Device:
        return HpuDevice()

    @classmethod
    def hpu_device(cls) -> HpuDevice:
        device = cls.plugin_device()
        assert isinstance(device, HpuDevice)
        return device

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "backend_plugin.devices.hpu.communicator.HpuCommunicator"

    @classmethod
    def use_sync_weight_loader(cls) -> bool:
        """Lazy mode would put off every copy, and so keep the whole checkpoint in memory twice."""
        return cls.hpu_device().bridge.lazy

    @classmethod
    def make_synced_weight_loader(
        cls, original_weight_loader: Callable[..., Any]
    ) -> Callable[..., Any]:
        # `wraps` also keeps the attributes by which vLLM's models tell loaders apart.
        @wraps(original_weight_loader)
        def load(*arguments: Any, **named: Any) -> Any:
            result = original_weight_loader(*arguments, **named)
            cls.hpu_device().bridge.synchronize()
            return result

        return load

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """Refuse outside a worker, because asking would take the card that the worker needs.

        vLLM's front end asks in order to choose its defaults, and does without an answer.
        """
        if not cls.hpu_device().started:
            raise RuntimeError("Only a worker may ask a Gaudi card for its memory.")
        return super().get_device_total_memory(device_id)

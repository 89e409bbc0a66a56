"""The Ascend device's platform."""

from typing import TYPE_CHECKING, cast

from backend_plugin.core.device import Device
from backend_plugin.devices.npu import vendor
from backend_plugin.devices.npu.base import KERNEL_BLOCK
from backend_plugin.devices.npu.device import NpuDevice
from backend_plugin.host.platform import PluginPlatform

if TYPE_CHECKING:
    from backend_plugin.host.vllm_types import VllmConfig


class NpuPlatform(PluginPlatform):
    device_name = device_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    ray_device_key = "NPU"
    device_control_env_var = vendor.VISIBLE_DEVICES
    ray_noset_device_env_vars = [f"RAY_EXPERIMENTAL_NOSET_{vendor.VISIBLE_DEVICES}"]  # noqa: RUF012
    worker_class = "backend_plugin.devices.npu.worker.NpuWorker"
    attention_backend_class = "backend_plugin.devices.npu.backend.NpuAttentionBackend"

    @classmethod
    def create_device(cls) -> Device:
        return NpuDevice()

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """Refuse outside a worker, because asking claims chip 0, which may be another server's.

        vLLM's front end asks in order to choose its defaults, and does without an answer.
        """
        if not cast(NpuDevice, cls.plugin_device()).started:
            raise RuntimeError("Only a worker may ask an NPU for its memory.")
        return super().get_device_total_memory(device_id)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        cache = vllm_config.cache_config
        if not cache.user_specified_block_size:
            # vLLM asks the attention backend only later, and its own default would be refused.
            cache.block_size += -cache.block_size % KERNEL_BLOCK
        super().check_and_update_config(vllm_config)

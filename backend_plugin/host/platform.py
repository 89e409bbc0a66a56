"""The base of every device's platform.

vLLM imports this while it imports itself, so other vLLM modules are imported on use.
"""

from functools import cache
from typing import TYPE_CHECKING, ClassVar

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from backend_plugin.core.device import Device
from backend_plugin.core.imports import import_class
from backend_plugin.host.current import RAY_CPU, current_device

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.inputs import EngineInput
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams
    from vllm.v1.attention.backend import AttentionBackend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

# Device packages also import the last two from here.
__all__ = ["PluginPlatform", "RAY_CPU", "current_device"]  # noqa: RUF022


class PluginPlatform(Platform):
    """A subclass sets vLLM's `device_name`, `device_type` and `dispatch_key`, and makes a device.

    Where the device needs more than its ops, it also names its own worker or attention backend.
    """

    _enum = PlatformEnum.OOT
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    worker_class: ClassVar[str] = "backend_plugin.host.worker.PluginWorker"
    attention_backend_class: ClassVar[str] = "backend_plugin.host.attention.PluginAttentionBackend"

    @classmethod
    def create_device(cls) -> Device:
        raise NotImplementedError

    @classmethod
    @cache
    def plugin_device(cls) -> Device:
        return cls.create_device()

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return list(self.plugin_device().capabilities.dtypes)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.plugin_device().name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return cls.plugin_device().memory().total

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing, because vLLM's own kernels are for CUDA."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        if device.type != "cpu":
            torch.get_device_module(device).set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from backend_plugin.host.quantization.registry import admit_quantization
        from backend_plugin.host.startup.problems import reporting

        with reporting():
            admit_quantization(quant, cls.plugin_device())

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from backend_plugin.host.connector.config import settle_connector
        from backend_plugin.host.startup.config import choose_eager_execution
        from backend_plugin.host.startup.problems import reporting

        choose_eager_execution(vllm_config)
        with reporting():
            settle_connector(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from backend_plugin.host.startup.config import settle_config

        settle_config(vllm_config, cls.plugin_device(), cls.worker_class)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from backend_plugin.host.startup.refusals import refuse_unsupported_attention

        refuse_unsupported_attention(attn_selector_config, cls.plugin_device())
        return cls.attention_backend_class

    @classmethod
    def _find_non_ssm_backends(cls, vllm_config: "VllmConfig") -> list[type["AttentionBackend"]]:
        """vLLM chooses the block size from these backends.

        A pipeline stage that has only recurrent layers finds none, but must choose the same size
        as the other stages.
        """
        backends = super()._find_non_ssm_backends(vllm_config)
        if not backends and vllm_config.model_config.is_hybrid:
            return [import_class(cls.attention_backend_class)]
        return backends

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        if cls.device_type == "cpu":
            return "backend_plugin.host.parallel.communicator.OrderedCommunicator"
        return super().get_device_communicator_cls()

    @classmethod
    def validate_request(
        cls, processed_inputs: "EngineInput", params: "SamplingParams | PoolingParams"
    ) -> None:
        from vllm.sampling_params import SamplingParams

        from backend_plugin.host.step.sampling_params import validate_sampling_params

        # vLLM checks the parameters of a pooling request, and only its own poolers read them.
        if isinstance(params, SamplingParams):
            validate_sampling_params(params)

"""The uses of --enable-lora that are refused at start-up."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from backend_plugin.core.device import Device


def lora_problems(config: VllmConfig, device: Device) -> Iterator[tuple[str, str]]:
    if config.lora_config is not None:
        yield "LoRA (--enable-lora)", "Leave it out."

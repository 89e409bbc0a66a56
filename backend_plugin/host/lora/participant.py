"""Gives each token of a pass the adapter of its request."""

from torch import nn
from vllm.config import VllmConfig

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.step.participant import Participant


class Adapters(Participant):
    def __init__(self, config: VllmConfig, model: nn.Module, device: Device) -> None:
        raise UnsupportedError("LoRA (--enable-lora)", "Leave it out.")

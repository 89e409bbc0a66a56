"""Loads a model with vLLM's loader, once it is known to fit."""

from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader

from backend_plugin.core.device import Device
from backend_plugin.core.memory import require_room_for_weights
from backend_plugin.host.layers.fused import register_fused_layers


def load_model(config: VllmConfig, device: Device) -> Any:
    register_fused_layers()
    memory = device.memory()
    loader = get_model_loader(config.load_config)
    read_weights = loader.load_weights

    # The host grants memory at once and fails only on its use, by killing the process. So the
    # moment to check is after the parameters exist and before anything is read into them.
    def check_and_read(model: nn.Module, model_config: ModelConfig) -> Any:
        require_room_for_weights(sum(weight.nbytes for weight in model.parameters()), memory)
        return read_weights(model, model_config)

    loader.load_weights = check_and_read
    return loader.load_model(vllm_config=config, model_config=config.model_config)

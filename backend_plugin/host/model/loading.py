"""Loads a model with vLLM's loader, once it is known to fit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.tensorizer import is_vllm_tensorized

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.core.memory import require_room_for_weights
from backend_plugin.host.cache.layers import refuse_foreign_layers
from backend_plugin.host.layers.base import OnDevice
from backend_plugin.host.layers.linear import prepare_linear_layers
from backend_plugin.host.layers.registry import register_layers
from backend_plugin.host.model.accounting.reading import CheckpointAccount
from backend_plugin.host.parallel.shared_host import pool_needs
from backend_plugin.host.quantization.on_load import ROUNDINGS
from backend_plugin.system.load_pages import prefer_huge_pages

_HEAD_BITS = 8  # under int4 too: its errors go straight into the logits


def weight_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def load_model(
    config: VllmConfig, model_config: ModelConfig, device: Device, group: Any, prefix: str = ""
) -> Any:
    """Every rank of `group` loads its part at the same time."""
    account = CheckpointAccount(config.load_config, model_config)
    return _load(config, model_config, device, group, prefix, account, account.settle)


def load_draft_head(
    config: VllmConfig, model_config: ModelConfig, device: Device, group: Any
) -> tuple[Any, CheckpointAccount]:
    """Settle the account once the head has borrowed what it lacks from its target."""
    account = CheckpointAccount(config.load_config, model_config)
    return _load(config, model_config, device, group, "", account, lambda model: None), account


def _load(
    config: VllmConfig,
    model_config: ModelConfig,
    device: Device,
    group: Any,
    prefix: str,
    account: CheckpointAccount,
    after_reading: Callable[[nn.Module], None],
) -> Any:
    register_layers(model_config)
    memory = device.memory()
    loader = get_model_loader(config.load_config)
    read_weights, is_built = loader.load_weights, False

    # The host grants memory at once and fails only on its use, by killing the process. So the
    # moment to check is after the parameters exist and before anything is read into them.
    def check_and_read(model: nn.Module, model_config: ModelConfig) -> None:
        nonlocal is_built
        is_built = True
        refuse_foreign_layers(config)
        _refuse_serialized_model(loader, config)
        sizes, pooled = pool_needs(weight_bytes(model), memory, device, group)
        require_room_for_weights(sum(sizes), pooled)
        prefer_huge_pages(model.parameters())
        account.read(model, lambda: read_weights(model, model_config), group)
        after_reading(model)

    loader.load_weights = check_and_read
    try:
        return loader.load_model(vllm_config=config, model_config=model_config, prefix=prefix)
    except (AssertionError, NotImplementedError, torch.AcceleratorError) as error:
        if is_built:
            raise
        raise PluginError(
            f"vLLM could not build {model_config.architecture} for the {device.name} device: "
            f"{error!r}. Some of its models need a GPU; docs/models.md lists those that run."
        ) from error


def _refuse_serialized_model(loader: Any, config: VllmConfig) -> None:
    """Only the file tells which of its two kinds tensorizer is given."""
    if config.load_config.load_format == "tensorizer" and is_vllm_tensorized(
        loader.tensorizer_config
    ):
        raise UnsupportedError(
            "--load-format tensorizer with a model that vLLM has serialized",
            "Its weights are arranged for a GPU's kernels. Serve the original checkpoint.",
        )


def prepare_model(model: nn.Module, model_config: ModelConfig, device: Device) -> None:
    """Put loaded weights in the form that the device computes with."""
    for layer in model.modules():
        if isinstance(layer, OnDevice):
            layer.prepare_weights()
    # For a head of another dtype, vLLM multiplies with the weight itself.
    prepare_linear_layers(
        model,
        device.ops,
        with_head=model_config.head_dtype == model_config.dtype,
        head_bits=_HEAD_BITS if model_config.quantization in ROUNDINGS else None,
    )

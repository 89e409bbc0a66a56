"""Loads a model with vLLM's loader, once it is known to fit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import GroupCoordinator
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.model_loader import BaseModelLoader, get_model_loader
from vllm.model_executor.model_loader.tensorizer import is_vllm_tensorized
from vllm.model_executor.model_loader.tensorizer_loader import TensorizerLoader
from vllm.model_executor.models.utils import AutoWeightsLoader

from backend_plugin.compat.patching import rebound
from backend_plugin.core.device import FLOATING_DTYPES, Device
from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.core.memory import require_room_for_weights
from backend_plugin.host.cache.layers import refuse_foreign_layers
from backend_plugin.host.gguf.loader import gguf_loader
from backend_plugin.host.layers.base import OnDevice
from backend_plugin.host.layers.experts import checkpoint_experts_of
from backend_plugin.host.layers.linear import prepare_linear_layers
from backend_plugin.host.layers.registry import register_layers
from backend_plugin.host.layers.torch_layers import convert_torch_layers
from backend_plugin.host.model.accounting.reading import CheckpointAccount
from backend_plugin.host.model.early_packing import EarlyPacking
from backend_plugin.host.model.weight_sizes import weight_sizes
from backend_plugin.host.parallel.shared_machine import pool_needs
from backend_plugin.host.quantization.method import CheckpointMethod
from backend_plugin.host.quantization.on_load import head_bits_on_load
from backend_plugin.system.load_pages import prefer_huge_pages


def refuse_split_groups(model: nn.Module, ranks: int) -> None:
    """For a model that was built on one rank, raise what tensor parallelism would."""
    for layer in model.modules():
        if experts := checkpoint_experts_of(layer):
            experts.refuse_split(ranks)
        elif (
            isinstance(layer, RowParallelLinear | ColumnParallelLinear)
            and not layer.disable_tp
            and isinstance(method := layer.quant_method, CheckpointMethod)
        ):
            if isinstance(layer, RowParallelLinear):
                method.refuse_split(ranks)
            else:
                method.refuse_column_split(layer, ranks)


def load_model(
    config: VllmConfig,
    model_config: ModelConfig,
    device: Device,
    group: GroupCoordinator,
    prefix: str = "",
) -> Any:
    """Load this rank's part of a model. Every rank of `group` must call this at the same time.

    vLLM's models share no base class that declares their methods, so the result is untyped.
    """
    account = CheckpointAccount(config.load_config, model_config)
    return _load(config, model_config, device, group, prefix, account, account.settle)


def load_draft_head(
    config: VllmConfig, model_config: ModelConfig, device: Device, group: GroupCoordinator
) -> tuple[Any, CheckpointAccount]:
    """Load a draft head, whose checkpoint may lack the embedding and the output layer.

    The caller shares the target's with it, and then calls `settle` on the account to check that
    nothing else is missing.
    """
    account = CheckpointAccount(config.load_config, model_config)
    return _load(config, model_config, device, group, "", account, lambda model: None), account


def _load(
    config: VllmConfig,
    model_config: ModelConfig,
    device: Device,
    group: GroupCoordinator,
    prefix: str,
    account: CheckpointAccount,
    after_reading: Callable[[nn.Module], None],
) -> Any:
    register_layers(model_config)
    memory = device.memory()
    gguf = gguf_loader(config, model_config, device)
    loader = gguf or get_model_loader(config.load_config)
    read_weights, is_built = loader.load_weights, False

    # Linux grants any allocation, and kills the process when it touches memory that is not there.
    # So we check once the parameters exist, and before anything is read into them.
    def check_and_read(model: nn.Module, model_config: ModelConfig) -> None:
        nonlocal is_built
        is_built = True
        refuse_foreign_layers(config)
        _refuse_serialized_model(loader)
        if gguf:
            gguf.take_over_layers(model)
        needed = weight_sizes(model, model_config, config.load_config, gguf).loading
        sizes, pooled = pool_needs(needed, memory, config, device, group)
        require_room_for_weights(sum(sizes), pooled)
        prefer_huge_pages(model.parameters())
        packing = EarlyPacking(model, device.ops, config.load_config)
        if config.load_config.load_format == "dummy":
            fill = partial(_fill_with_dummies, read_weights, model_config)
            packing.fill_one_by_one(fill)
            fill(model)
        else:
            read = partial(read_weights, model, model_config)
            account.read(model, read, group, packing.while_reading)
            packing.finish()
        after_reading(model)
        if gguf:
            gguf.pack_layers()

    try:
        with rebound("checked_weight_loading", loader, load_weights=check_and_read), _quiet_casts():
            return loader.load_model(vllm_config=config, model_config=model_config, prefix=prefix)
    except (AssertionError, NotImplementedError, torch.AcceleratorError) as error:
        if is_built:
            raise
        raise PluginError(
            f"vLLM could not build {model_config.architecture} for the {device.name} device: "
            f"{error!r}. Some of its models need a GPU; "
            "`backend-plugin docs models` lists those that run."
        ) from error


@contextmanager
def _quiet_casts() -> Iterator[None]:
    """vLLM would warn of each tensor of a float32 checkpoint that --dtype has it round."""

    def is_news(record: logging.LogRecord) -> bool:
        is_cast = str(record.msg).startswith("Attempted to load weight %s with dtype")
        dtypes = record.args[1:] if isinstance(record.args, tuple) else ()
        return not (is_cast and all(dtype in FLOATING_DTYPES for dtype in dtypes))

    loader_log = logging.getLogger(AutoWeightsLoader.__module__)
    loader_log.addFilter(is_news)
    try:
        yield
    finally:
        loader_log.removeFilter(is_news)


def _fill_with_dummies(
    fill_floats: Callable[[nn.Module, ModelConfig], None], config: ModelConfig, module: nn.Module
) -> None:
    """vLLM leaves bytes as they happen to be, but not every byte is a valid code or scale."""
    fill_floats(module, config)
    for weight in module.parameters():
        if weight.dtype in (torch.int8, torch.uint8):
            weight.data.zero_()


def _refuse_serialized_model(loader: BaseModelLoader) -> None:
    """tensorizer reads plain checkpoints and serialized vLLM models. Only the file tells which."""
    if isinstance(loader, TensorizerLoader) and is_vllm_tensorized(loader.tensorizer_config):
        raise UnsupportedError(
            "--load-format tensorizer with a model that vLLM has serialized",
            "Its weights are arranged for a GPU's kernels. Serve the original checkpoint.",
        )


def prepare_model(model: nn.Module, model_config: ModelConfig, device: Device) -> None:
    """Put loaded weights in the form that the device computes with."""
    for layer in model.modules():
        if isinstance(layer, OnDevice):
            layer.prepare_weights()
    convert_torch_layers(model, model_config, device)
    # If the output layer has its own dtype, vLLM uses its weight directly, so it is not packed.
    prepare_linear_layers(
        model,
        device.ops,
        with_head=model_config.head_dtype == model_config.dtype,
        head_bits=head_bits_on_load(model_config),
    )

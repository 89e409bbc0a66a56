"""The model's layers that keep a cache, and the tensors that each of them needs."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import MambaSpec

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.attention import PluginAttentionBackend
from backend_plugin.host.cache.state_kinds import state_kind
from backend_plugin.host.current import current_device

DRAFT_PREFIX = "draft_model"  # keeps the names of its layers apart from the target's


@dataclass(frozen=True)
class Part:
    """One tensor of a layer's cache, as each block holds it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def cache_layers(config: VllmConfig) -> dict[str, Any]:
    layers = config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if isinstance(layer, AttentionLayerBase)}


def is_recurrent(spec: Any) -> bool:
    return isinstance(spec, MambaSpec)


def cache_parts(layer: Any, spec: Any) -> tuple[Part, ...]:
    if is_recurrent(spec):
        return (
            Part("convolution state", layer.conv_shape(), spec.dtypes[0]),
            Part("recurrent state", layer.recurrent_shape(), torch.float32),
        )
    row, heads = spec.state_content_size_bytes // spec.dtype.itemsize, spec.num_kv_heads
    # A latent cache has no values of its own.
    if current_device().capabilities.separate_keys_and_values and row > spec.head_size:
        return (
            Part("keys", (spec.block_size, heads, spec.head_size), spec.dtype),
            Part("values", (spec.block_size, heads, row - spec.head_size), spec.dtype),
        )
    return (Part("rows", (heads, spec.block_size, row), spec.dtype),)


def refuse_foreign_layers(config: VllmConfig) -> None:
    """A layer that we did not replace would look for CUDA kernels at the first request."""
    for layer in cache_layers(config).values():
        if hasattr(layer, "mamba_type"):
            ours = getattr(layer, "kind", None) is state_kind(layer.mamba_type)
        else:
            ours = issubclass(layer.get_attn_backend(), PluginAttentionBackend)
        if not ours:
            raise UnsupportedError(
                f"{type(layer).__name__} layers", "docs/models.md lists the models that run."
            )

"""Rotary embeddings that take one call to the device each."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import (
    DeepseekScalingRotaryEmbedding,
)
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from backend_plugin.host.current import current_device
from backend_plugin.host.layers.base import OnDevice, substitute

_Rotated = tuple[Tensor, Tensor | None]


def _fits_op(table: Tensor, query: Tensor, offsets: Tensor | None = None) -> bool:
    return table.dtype == query.dtype and query.stride(-1) == 1 and offsets is None


class PluginRotaryEmbedding(OnDevice, RotaryEmbedding):
    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor | None = None) -> _Rotated:
        table = self.cos_sin_cache
        if positions.dim() != 1 or not _fits_op(table, query):
            return self.forward_native(positions, query, key)
        self.ops.rotary_embedding(positions, query, key, table, self.head_size, self.is_neox_style)
        return query, key


class PluginDeepseekRotaryEmbedding(OnDevice, DeepseekScalingRotaryEmbedding):
    def forward_oot(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> _Rotated:
        table = self.cos_sin_cache
        if positions.dim() != 1 or not _fits_op(table, query, offsets):
            return self.forward_native(positions, query, key, offsets)
        self.ops.rotary_embedding(positions, query, key, table, self.head_size, self.is_neox_style)
        return query, key


class PluginMultiAxisRotaryEmbedding(OnDevice, MRotaryEmbedding):
    """M-RoPE, in which a token has a position in time, height and width."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        axes = _axes_of(self.mrope_section or [], self.mrope_interleaved)
        self._axes = torch.tensor(axes, dtype=torch.int64, device=current_device().torch_device)

    def forward_oot(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> _Rotated:
        table = self.cos_sin_cache
        if positions.stride(-1) != 1 or not _fits_op(table, query, offsets):
            return self.forward_native(positions, query, key, offsets)
        rest = query, key, table, self.head_size, self.is_neox_style
        if positions.dim() == 1:
            self.ops.rotary_embedding(positions, *rest)
        else:
            self.ops.multi_axis_rotary_embedding(positions, self._axes, *rest)
        return query, key


def _axes_of(sections: list[int], interleaved: bool) -> list[int]:
    """The axis that each frequency follows. `sections` says how many each axis has."""
    if not interleaved:
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    # Three axes take turns, and the first takes the turns of one that has had its share.
    return [index % 3 if index // 3 < sections[index % 3] else 0 for index in range(sum(sections))]


def register_rotary_embeddings() -> None:
    # vLLM looks replacements up by exact class name, so each scaling variant needs its own.
    for variant in list(_table_only_variants(RotaryEmbedding)):
        substitute(variant, type(f"Plugin{variant.__name__}", (PluginRotaryEmbedding, variant), {}))
    substitute(RotaryEmbedding, PluginRotaryEmbedding)
    substitute(DeepseekScalingRotaryEmbedding, PluginDeepseekRotaryEmbedding)
    substitute(MRotaryEmbedding, PluginMultiAxisRotaryEmbedding)


def _table_only_variants(base: type[RotaryEmbedding]) -> Iterator[type[RotaryEmbedding]]:
    """vLLM's subclasses that fill the cosine and sine table differently, but rotate alike."""
    for variant in base.__subclasses__():
        own = issubclass(variant, OnDevice)
        if not own and variant.forward_native is RotaryEmbedding.forward_native:
            yield variant
            yield from _table_only_variants(variant)

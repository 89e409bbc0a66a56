"""The attention backend: vLLM's layer calls it, and it calls the device's ops."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from backend_plugin.core.device import FLOATING_DTYPES, Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.ops import AttentionOptions
from backend_plugin.core.plan import DeviceMetadata
from backend_plugin.host.cache_reports import ReportsCache
from backend_plugin.host.current import current_device

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention

INTEGER_CACHE = "int8_per_token_head"  # the one quantized `--kv-cache-dtype` that we take
# vLLM's names for causal attention, for attention without a cache, and for cross-attention.
DECODER, ENCODER_ONLY, CROSS = "decoder", "encoder_only", "encoder_decoder"
LOOKAHEAD = "lookahead"  # the side input for `Ops.lookahead_attention`, in passes that need it
_PREFERRED_BLOCK_SIZE = 64  # the keys that the CPU's attention kernel takes at a time
_SCALE_BYTES = 8  # an int8 cache has a float32 scale for each key, and one for each value


def refuse_head_size(size: int, device: Device) -> None:
    if size % (multiple := device.capabilities.head_size_multiple):
        raise UnsupportedError(
            f"a head size of {size} on the {device.name} device",
            f"It needs a multiple of {multiple}; BACKEND_PLUGIN_DEVICE=reference takes any.",
        )


class PluginAttention(ReportsCache, AttentionImpl):
    """One layer. Its `attn_metadata` comes from `KVCache.plan_groups`."""

    looks_ahead = False  # whether the tokens of an image see each other in this layer

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **variants: Any,
    ) -> None:
        if named := [name for name, value in variants.items() if value not in (None, False)]:
            raise UnsupportedError(
                f"attention with {named[0]}",
                "`backend-plugin docs models` lists the models that run.",
            )
        device = current_device()
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self._ops = device.ops
        self._owns_cache = kv_sharing_target_layer_name is None
        self._sinks, self._kind = sinks, attn_type
        if attn_type != DECODER and (logits_soft_cap or alibi_slopes or sinks is not None):
            raise UnsupportedError(
                f"{attn_type} attention with a soft cap, ALiBi or sinks",
                "`backend-plugin docs models` lists the models that run.",
            )
        slopes = None
        if alibi_slopes is not None:
            slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32, device=device.torch_device)
        self._options = AttentionOptions(
            float(scale), sliding_window or 0, float(logits_soft_cap or 0), alibi_slopes=slopes
        )

    @property
    def window(self) -> int:
        return self._options.window

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self._sinks is not None:
            self._options = replace(self._options, sinks=self._sinks.detach().float())

    def forward(
        self,
        layer: "Attention",
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: DeviceMetadata,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if key is not None and value is not None:
            if self._kind == ENCODER_ONLY:
                scale, window = self._options.scale, self._options.window
                self._ops.encoder_attention(output, query, key, value, attn_metadata, scale, window)
                return output
            if self._kind == CROSS:  # its keys come only once, and are not the queries' tokens
                writes, attn_metadata = attn_metadata
                self._ops.write_kv_cache(kv_cache, key, value, writes)
            elif self._owns_cache:
                self._ops.write_kv_cache(kv_cache, key, value, attn_metadata)
                self.report_cached()
        if self.looks_ahead and LOOKAHEAD in (given := get_forward_context().additional_kwargs):
            self._ops.lookahead_attention(
                output, query, kv_cache, given[LOOKAHEAD], attn_metadata, self._options
            )
        else:
            self._ops.paged_attention(output, query, kv_cache, attn_metadata, self._options)
        return output


class PluginAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOATING_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PluginAttention]:
        return PluginAttention

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder]:
        """The abstract class will do, because our runner asks the device for attention metadata.

        Some of vLLM's layers change their mask by deriving a builder from this one. That would
        have no effect here, so `refuse_foreign_layers` looks for such layers.
        """
        return AttentionMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[MultipleOf]:
        return [MultipleOf(current_device().capabilities.block_size_multiple)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        size, config = _PREFERRED_BLOCK_SIZE, get_current_vllm_config_or_none()
        if config is not None and config.model_config is not None:
            # A chunk of local attention must consist of whole blocks.
            size = math.gcd(size, config.model_config.attention_chunk_size or 0)
        return max(size, current_device().capabilities.block_size_multiple)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """The layouts that keep one head's share of a block contiguous."""
        return (KVCacheLayout.LBHNC, KVCacheLayout.BLHNC)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Make room for the scales in each row of an int8 cache."""
        if spec.dtype != torch.int8:
            return spec
        return replace(spec, state_content_bytes=spec.head_size + spec.head_size_v + _SCALE_BYTES)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

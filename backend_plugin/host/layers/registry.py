"""Tells vLLM which of its layers to build as ours."""

from functools import cache

from vllm.config import ModelConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.host.layers.experts import register_experts
from backend_plugin.host.layers.fused import register_fused_layers
from backend_plugin.host.layers.laguna import register_laguna
from backend_plugin.host.layers.latent import register_latent_attention
from backend_plugin.host.layers.media_attention import (
    register_media_attention,
    register_whisper_attention,
)
from backend_plugin.host.layers.rotary import register_rotary_embeddings
from backend_plugin.host.layers.sparse_config import complete_sparse_config, is_sparse


def register_layers(model: ModelConfig) -> None:
    _register_common_layers()
    if is_sparse(model):
        from backend_plugin.host.layers.indexer import register_indexer

        complete_sparse_config(model.hf_text_config)
        register_indexer()
    # Importing vLLM's recurrent layers takes seconds, which other models need not wait.
    if model.is_hybrid or model.is_attention_free:
        _register_recurrent_layers()
    if model.architecture == "KimiLinearForCausalLM" and is_open(VLLM.at_least("0.35")):
        # Under tensor parallelism, vLLM would pad narrow experts for its GPU kernels.
        model.hf_text_config.min_moe_intermediate_per_partition = 0
        _register_kimi_layers()
    if model.architecture == "LagunaForCausalLM":
        register_laguna()
    if model.is_encoder_decoder:
        register_whisper_attention()


@cache
def _register_common_layers() -> None:
    register_fused_layers()
    register_rotary_embeddings()
    register_experts()
    register_media_attention()
    register_latent_attention()
    register_backend(
        AttentionBackendEnum.FLASH_ATTN_DIFFKV,
        "backend_plugin.host.layers.unequal_heads.UnequalHeadsBackend",
    )


@cache
def _register_recurrent_layers() -> None:
    from backend_plugin.host.layers.gated_norms import register_gated_norms
    from backend_plugin.host.layers.lightning import register_lightning_attention
    from backend_plugin.host.layers.mamba1 import register_mamba1
    from backend_plugin.host.layers.recurrent import register_recurrent_layers
    from backend_plugin.host.layers.short_conv import register_short_convolution

    register_recurrent_layers()
    register_gated_norms()
    register_short_convolution()
    register_lightning_attention()
    register_mamba1()
    if is_open(VLLM.at_least("0.35")):
        from backend_plugin.host.layers.olmo_hybrid import register_olmo_hybrid

        register_olmo_hybrid()


@cache
def _register_kimi_layers() -> None:
    """Importing these imports all of Kimi's model code."""
    from backend_plugin.host.layers.kimi import register_kimi_layers

    register_kimi_layers()

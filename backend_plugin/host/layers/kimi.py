"""Kimi Linear's layers: a delta rule whose rows decay at their own paces, and latent attention."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.models.kimi_k3.amd.linear import KimiMoE
from vllm.models.kimi_k3.amd.mla import KimiK3MultiHeadLatentAttentionWrapper

from backend_plugin.compat.patching import rebind
from backend_plugin.core.ops import Decay
from backend_plugin.host.cache.state_kinds import StateKind
from backend_plugin.host.current import current_device
from backend_plugin.host.layers.base import substitute
from backend_plugin.host.layers.latent import PluginLatentAttention
from backend_plugin.host.layers.recurrent import ConvolvedRecurrence, require_capability


class PluginKimiDeltaNet(ConvolvedRecurrence, KimiGatedDeltaNetAttention):
    kind = StateKind.GATED_DELTA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_capability(current_device().capabilities.general_delta_rule, "Kimi's delta rule")
        super().__init__(*args, **kwargs)

    def recurrent_shape(self) -> tuple[int, int, int]:
        return self.local_num_heads, self.head_dim, self.head_dim

    def conv_sections(self) -> list[tuple[int, int]]:
        return [(self.num_heads, self.head_dim)] * 3

    def prepare_weights(self) -> None:
        super().prepare_weights()
        self._taps = self._taps.to(self.model_config.dtype)  # vLLM widens them as it loads
        dt_bias = self.dt_bias.detach().unflatten(0, (-1, self.head_dim))
        rate = -self.A_log.detach().exp()[:, None].expand_as(dt_bias)
        self._decay = Decay(rate.contiguous(), dt_bias)

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        heads = (self.local_num_heads, self.head_dim)
        sizes = [3 * self.local_projection_size, *heads]
        mixed, beta, narrow_dt = self.in_proj_qkvgfab(hidden_states)[0].split(sizes, 1)
        metadata = self.attention_metadata()
        query, key, value = self._convolve(mixed, metadata).unflatten(1, (3, *heads)).unbind(1)
        dt = self.f_b_proj(narrow_dt)[0].unflatten(1, heads)
        out = self.ops.general_delta_rule(
            query, key, value, dt, beta, self._decay, 1.0, self.kv_cache[1], metadata
        )
        self.report_cached()
        gate = self.g_b_proj(self.g_a_proj(hidden_states)[0])[0]
        normed = self.ops.rms_norm(out, self.o_norm.weight, self.o_norm.eps).flatten(1)
        return self.o_proj(normed * torch.sigmoid(gate))[0]


class PluginKimiLatentAttention(PluginLatentAttention, KimiK3MultiHeadLatentAttentionWrapper):
    """Kimi's class only adds fused GPU kernels to the usual latent attention."""

    def process_weights_after_loading(self) -> None:
        """vLLM would arrange the weights for those kernels."""


def register_kimi_layers() -> None:
    substitute(KimiGatedDeltaNetAttention, PluginKimiDeltaNet)
    substitute(KimiK3MultiHeadLatentAttentionWrapper, PluginKimiLatentAttention)
    rebind("portable_kimi_linear", KimiMoE, process_weights_after_loading=lambda self: None)

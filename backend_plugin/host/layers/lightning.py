"""MiniMax's lightning attention, as in Ling 2.5 and Ring 2.5. vLLM keeps its projections."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.mamba.linear.bailing_linear_attn import BailingMoELinearAttention
from vllm.v1.kv_cache_interface import MambaSpec

from backend_plugin.core.ops import Decay
from backend_plugin.host.cache.parts import Part
from backend_plugin.host.cache.state_kinds import StateKind
from backend_plugin.host.layers.base import substitute
from backend_plugin.host.layers.recurrent import RecurrentLayer

_SOFTPLUS_IS_ONE_AT = math.log(math.e - 1)


class PluginLightningAttention(RecurrentLayer, BailingMoELinearAttention):
    """Each head's state decays at a fixed rate, and gains the outer product of key and value.

    That is Mamba2's scan with a time step of 1 and no skip connection. The layer thus needs no op
    of its own, and runs on every device's existing kernel. As in vLLM, it computes in float32.
    """

    kind = StateKind.LIGHTNING

    def cache_parts(self, spec: MambaSpec) -> tuple[Part, ...]:
        shape = (self.tp_heads, self.head_dim, self.head_dim)
        return (Part("recurrent state", shape, torch.float32),)

    def states_by_head(self) -> list[tuple[int, Tensor]]:
        return [(self.num_heads, self.kv_cache[0][:, None])]

    def prepare_weights(self) -> None:
        self._gate_scales = self.g_norm.weight.detach().float()
        rate = -self.tp_slope.flatten().to(self._gate_scales)
        self._decay = Decay(rate, torch.full_like(rate, _SOFTPLUS_IS_ONE_AT))
        self._no_skip = torch.zeros_like(rate)
        if self.use_qk_norm:
            self._query_scales = self.query_layernorm.weight.detach().float()
            self._key_scales = self.key_layernorm.weight.detach().float()

    def forward(self, hidden_states: Tensor, output: Tensor, positions: Tensor) -> None:
        projected, epsilon = self.query_key_value(hidden_states)[0].float(), self.rms_norm_eps
        if self.linear_silu:
            projected = functional.silu(projected)
        query, key, value = projected.unflatten(1, (3, self.tp_heads, -1)).unbind(1)
        if self.use_qk_norm:
            query = self.ops.rms_norm(query, self._query_scales, epsilon)
            key = self.ops.rms_norm(key, self._key_scales, epsilon)
        if self.linear_rope:
            query, key = self.rotary_emb(positions, query, key)
        mixed = self.ops.mamba2_scan(
            value,
            key,
            query * self.scaling,
            value.new_zeros(value.shape[:2]),
            self._decay,
            self._no_skip,
            self.kv_cache[0],
            self.attention_metadata(),
        )
        self.report_cached()
        groups = mixed.reshape(len(mixed), self.group_norm_size // self.tp_size, -1)
        normed = self.ops.rms_norm(groups, None, epsilon).flatten(1) * self._gate_scales
        gated = normed * torch.sigmoid(self.g_proj(hidden_states)[0].float())
        output.copy_(self.dense(gated.to(output.dtype))[0])


def register_lightning_attention() -> None:
    substitute(BailingMoELinearAttention, PluginLightningAttention)

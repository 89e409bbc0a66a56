"""The gated short convolution of LFM2 and LFM3. vLLM keeps its projections."""

import math

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.v1.kv_cache_interface import MambaSpec

from backend_plugin.host.cache.parts import Part
from backend_plugin.host.cache.state_kinds import StateKind
from backend_plugin.host.layers.base import substitute
from backend_plugin.host.layers.recurrent import RecurrentLayer, convolution_state_by_head


class PluginShortConv(RecurrentLayer, ShortConv):
    """This convolution has no activation, but `Ops.causal_conv1d` ends in a SiLU.

    So each channel is convolved twice, the second time with negated weights, and the results are
    subtracted: silu(s) - silu(-s) = s. The two terms have opposite signs, so nothing cancels. The
    layer thus needs no op of its own, and runs on every device's existing kernel.
    """

    kind = StateKind.SHORT_CONVOLUTION

    def cache_parts(self, spec: MambaSpec) -> tuple[Part, ...]:
        channels, _, width = self.conv.weight.shape
        return (Part("convolution state", (width - 1, 2 * channels), spec.dtypes[0]),)

    def states_by_head(self) -> list[tuple[int, Tensor]]:
        # The channels form no heads, so we divide them into a count that any TP size divides.
        heads = math.gcd(self.conv_dim, self.config.num_attention_heads)
        halves = [(heads, self.conv_dim // heads)] * 2
        return convolution_state_by_head(self.kv_cache[0], halves, self.conv.tp_size)

    def prepare_weights(self) -> None:
        self._taps = _with_negated_copy(self.conv.weight[:, 0].T)
        self._bias = None if self.conv.bias is None else _with_negated_copy(self.conv.bias)

    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        input_gate, output_gate, x = self.in_proj(hidden_states)[0].chunk(3, 1)
        gated = input_gate * x
        plain, negated = self.ops.causal_conv1d(
            torch.cat([gated, gated], 1),
            self._taps,
            self._bias,
            self.kv_cache[0],
            self.attention_metadata(),
        ).chunk(2, 1)
        self.report_cached()
        output.copy_(self.out_proj(output_gate * (plain - negated))[0])


def _with_negated_copy(weight: Tensor) -> Tensor:
    return torch.cat([weight, -weight], -1).detach().contiguous()


def register_short_convolution() -> None:
    substitute(ShortConv, PluginShortConv)

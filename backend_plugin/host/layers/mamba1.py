"""The Mamba1 layer of Mamba, Falcon Mamba and Jamba, which vLLM has before 0.35."""

import math
from typing import Any

from torch import Tensor
from torch.nn import functional
from vllm.distributed import get_tensor_model_parallel_world_size

from backend_plugin.compat.probes import has_symbol
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.ops import Decay
from backend_plugin.host.cache.state_kinds import StateKind
from backend_plugin.host.current import current_device
from backend_plugin.host.layers.base import substitute
from backend_plugin.host.layers.recurrent import (
    ConvolvedRecurrence,
    convolution_state_by_head,
    require_capability,
)

# KV transfer divides a state among ranks by heads. Mamba1 has none, so its channels are put in up
# to this many groups, which the usual tensor-parallel sizes divide.
_MOST_GROUPS = 32

_HAS_MAMBA1 = has_symbol("vllm.model_executor.layers.mamba.mamba_mixer:MambaMixer")

if _HAS_MAMBA1:
    from vllm.model_executor.layers.mamba.mamba_mixer import MambaMixer

    class PluginMamba1(ConvolvedRecurrence, MambaMixer):
        kind = StateKind.MAMBA1

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            require_capability(current_device().capabilities.mamba1_scan, "Mamba1")
            super().__init__(*args, **kwargs)
            if self.activation not in ("silu", "swish"):
                raise UnsupportedError(f"Mamba1 with {self.activation}", "Use a model with SiLU.")
            self.tp_size = get_tensor_model_parallel_world_size()

        def recurrent_shape(self) -> tuple[int, int]:
            return self.ssm_state_size, self.intermediate_size // self.tp_size

        def conv_sections(self) -> list[tuple[int, int]]:
            groups = math.gcd(self.intermediate_size, _MOST_GROUPS)
            return [(groups, self.intermediate_size // groups)]

        def states_by_head(self) -> list[tuple[int, Tensor]]:
            """Both states have their channels last, and so divide in the same way."""
            return [
                view
                for state in self.kv_cache
                for view in convolution_state_by_head(state, self.conv_sections(), self.tp_size)
            ]

        def prepare_weights(self) -> None:
            super().prepare_weights()
            # vLLM's loader has already turned A_log into the rate.
            self._decay = Decay(self.A.detach().T.contiguous(), self.dt_proj.bias.detach().float())
            self._skip = self.D.detach().float()

        def forward(self, hidden_states: Tensor, output: Tensor) -> None:
            x, gate = self.in_proj(hidden_states)[0].chunk(2, 1)
            metadata = self.attention_metadata()
            x = self._convolve(x, metadata)
            sizes = [self.time_step_rank, self.ssm_state_size, self.ssm_state_size]
            narrow_dt, b, c = self.x_proj(x)[0].split(sizes, 1)
            if self.use_rms_norm:
                narrow_dt = self.dt_layernorm(narrow_dt)
                b, c = self.b_layernorm(b), self.c_layernorm(c)
            dt = self.dt_proj(narrow_dt)[0]  # without its bias, which the scan adds
            scanned = self.ops.mamba1_scan(
                x, b, c, dt, self._decay, self._skip, self.kv_cache[1], metadata
            )
            self.report_cached()
            output.copy_(self.out_proj(scanned * functional.silu(gate))[0])


def register_mamba1() -> None:
    if _HAS_MAMBA1:
        substitute(MambaMixer, PluginMamba1)

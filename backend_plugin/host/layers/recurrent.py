"""Gated delta net and Mamba2 layers. vLLM keeps their projections and norms."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1.kv_cache_interface import KVCacheSpec, MambaSpec

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.ops import Decay
from backend_plugin.core.plan import DeviceMetadata
from backend_plugin.host.cache.parts import DeclaresCacheParts, Part
from backend_plugin.host.cache.planner import HAS_LAYER_CONFIGS
from backend_plugin.host.cache.state_kinds import StateKind
from backend_plugin.host.cache_reports import ReportsCache
from backend_plugin.host.current import current_device
from backend_plugin.host.layers.base import OnDevice, substitute
from backend_plugin.host.quantization.on_load import RoundOnLoad


class RecurrentLayer(OnDevice, ReportsCache, DeclaresCacheParts, MambaBase):
    """The base of our recurrent layers. Each state that a layer keeps is one of its cache parts."""

    kind: ClassVar[StateKind]

    def states_by_head(self) -> list[tuple[int, Tensor]]:
        """For KV transfer: views that cover all states, each [slots, 1, heads, ...].

        Each comes with the number of heads that it has on all tensor-parallel ranks together.
        """
        raise NotImplementedError

    # vLLM's kernels can save a state from the middle of a prefill chunk, and its layers say so.
    # Ours cannot, so these overrides withdraw that offer, in the form that each release asks for
    # it. The scheduler then ends each chunk at a position whose state is to be reused.
    if HAS_LAYER_CONFIGS:

        def get_cache_checkpoint_alignment(self) -> None:
            return None

    else:

        def get_kv_cache_spec(self, vllm_config: VllmConfig) -> KVCacheSpec | None:
            return MambaBase.get_kv_cache_spec(self, vllm_config)

    def attention_metadata(self) -> DeviceMetadata:
        """What `Ops.plan_recurrence` returned for this layer's cache group."""
        return get_forward_context().attn_metadata[self.prefix]


def convolution_state_by_head(
    state: Tensor, sections: list[tuple[int, int]], ranks: int
) -> list[tuple[int, Tensor]]:
    """Views for `states_by_head`. `sections` is as `ConvolvedRecurrence.conv_sections` gives it."""
    widths = [max(1, heads // ranks) * width for heads, width in sections]
    return [
        (heads, part.unflatten(2, (-1, width)).transpose(1, 2)[:, None])
        for (heads, width), part in zip(sections, state.split(widths, 2), strict=True)
    ]


class ConvolvedRecurrence(RecurrentLayer):
    """A causal convolution and then a recurrence, with one state for each."""

    def recurrent_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def conv_sections(self) -> list[tuple[int, int]]:
        """How the convolution's channels divide, as into queries, keys and values.

        Each section is given as its number of heads on all ranks together, and a head's width.
        """
        raise NotImplementedError

    def cache_parts(self, spec: MambaSpec) -> tuple[Part, ...]:
        # vLLM widens the convolution state for draft tokens. We give each draft a slot instead.
        channels, _, width = self.conv1d.weight.shape
        return (
            Part("convolution state", (width - 1, channels), spec.dtypes[0]),
            Part("recurrent state", self.recurrent_shape(), torch.float32),
        )

    def states_by_head(self) -> list[tuple[int, Tensor]]:
        conv, recurrent = self.kv_cache
        views = convolution_state_by_head(conv, self.conv_sections(), self.tp_size)
        return [*views, (recurrent.shape[1] * self.tp_size, recurrent[:, None])]

    def prepare_weights(self) -> None:
        self._taps = self.conv1d.weight.detach()[:, 0].T.contiguous()

    def _convolve(self, x: Tensor, metadata: DeviceMetadata) -> Tensor:
        return self.ops.causal_conv1d(x, self._taps, self.conv1d.bias, self.kv_cache[0], metadata)


def require_capability(is_capable: bool, subject: str) -> None:
    if not is_capable:
        raise UnsupportedError(
            f"{subject} on the {current_device().name} device",
            "`backend-plugin docs models` lists the models that run.",
        )


class PluginGatedDeltaNet(ConvolvedRecurrence, QwenGatedDeltaNetAttention):
    kind = StateKind.GATED_DELTA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._beta_scale = self.beta_scale if is_open(VLLM.at_least("0.35")) else 1.0
        if self._beta_scale != 1:
            require_capability(
                current_device().capabilities.general_delta_rule,
                "a gated delta net with linear_allow_neg_eigval",
            )

    def recurrent_shape(self) -> tuple[int, int, int]:
        return self.num_v_heads // self.tp_size, self.head_k_dim, self.head_v_dim

    def conv_sections(self) -> list[tuple[int, int]]:
        keys = self.num_k_heads, self.head_k_dim
        return [keys, keys, (self.num_v_heads, self.head_v_dim)]

    def prepare_weights(self) -> None:
        super().prepare_weights()
        self._decay = Decay(-self.A_log.detach().float().exp(), self.dt_bias.detach().float())

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Replaces vLLM's forward, which chooses among CUDA kernels by dtype and release."""
        projected, gates = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:
            *inputs, z, beta, dt = self.fix_query_key_value_ordering(projected, gates)
            mixed_qkv = torch.cat([part.flatten(1) for part in inputs], 1)
        else:
            mixed_qkv, z = projected.tensor_split([self.conv_dim // self.tp_size], 1)
            beta, dt = self.split_ba(gates)
        mixed = self.advance(mixed_qkv, beta, dt, self.attention_metadata())
        self.report_cached()
        return self.out_proj(self.norm(mixed, z.reshape(mixed.shape)).flatten(1))[0]

    def advance(
        self, mixed_qkv: Tensor, beta: Tensor, dt: Tensor, metadata: DeviceMetadata
    ) -> Tensor:
        """Update the states. This reads no global context of vLLM's, so it can be compiled."""
        key_width = self.key_dim // self.tp_size
        mixed = self._convolve(mixed_qkv, metadata)
        query, key, value = mixed.tensor_split((key_width, 2 * key_width), 1)
        query, key = (part.unflatten(1, (-1, self.head_k_dim)) for part in (query, key))
        value, state = value.unflatten(1, (-1, self.head_v_dim)), self.kv_cache[1]
        if self._beta_scale != 1:
            decay = Decay(self._decay.rate[:, None], self._decay.dt_bias[:, None])
            return self.ops.general_delta_rule(
                query,
                key,
                value,
                dt.contiguous()[..., None],
                beta.contiguous(),
                decay,
                self._beta_scale,
                state,
                metadata,
            )
        return self.ops.gated_delta_rule(
            query, key, value, dt.contiguous(), beta.contiguous(), self._decay, state, metadata
        )


class PluginMamba2(ConvolvedRecurrence, MambaMixer2):
    kind = StateKind.MAMBA2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(MambaMixer2.__init__).bind(self, *args, **kwargs)
        given.apply_defaults()
        # To copy a group onto each rank, vLLM installs weight loaders that handle only floats.
        copies_groups = given.arguments["n_groups"] % get_tensor_model_parallel_world_size()
        if copies_groups and not isinstance(given.arguments["quant_config"], RoundOnLoad | None):
            raise UnsupportedError(
                "a quantized Mamba2 checkpoint with fewer groups than ranks",
                "Lower --tensor-parallel-size, or round the unquantized one with --quantization.",
            )
        super().__init__(*args, **kwargs)
        if self.activation not in ("silu", "swish"):
            raise UnsupportedError(f"Mamba2 with {self.activation}", "Use a model with SiLU.")

    def recurrent_shape(self) -> tuple[int, int, int]:
        return self.num_heads // self.tp_size, self.ssm_state_size, self.head_dim

    def conv_sections(self) -> list[tuple[int, int]]:
        # The norm has the true number of groups. The layer's also counts the ranks' copies of one.
        groups = self.norm.n_groups, self.ssm_state_size
        return [(self.num_heads, self.head_dim), groups, groups]

    def prepare_weights(self) -> None:
        super().prepare_weights()
        # vLLM's loader has already turned A_log into the rate.
        self._decay = Decay(self.A.detach().float(), self.dt_bias.detach().float())
        self._skip = self.D.detach().float()

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        sizes = [self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size]
        _, inputs, dt = torch.split(projected_states, sizes, 1)
        metadata = self.attention_metadata()
        x, b, c = self.split_hidden_states_B_C_fn(self._convolve(inputs, metadata))
        scanned = self.ops.mamba2_scan(
            x.unflatten(1, (-1, self.head_dim)),
            b.unflatten(1, (-1, self.ssm_state_size)),
            c.unflatten(1, (-1, self.ssm_state_size)),
            dt,
            self._decay,
            self._skip,
            self.kv_cache[1],
            metadata,
        )
        self.report_cached()
        output.copy_(scanned.flatten(1))


def register_recurrent_layers() -> None:
    substitute(QwenGatedDeltaNetAttention, PluginGatedDeltaNet)
    substitute(MambaMixer2, PluginMamba2)

"""The operations that a device provides to the model's layers."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

from torch import Tensor

from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.plan import GroupPlan, StatePlan, StepPlan


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2


class ExpertActivation(IntEnum):
    """The first three are those of `Activation`, on a gate half and an up half."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    CLAMPED_SILU = 3  # min(silu(gate), 7) * clamp(up, -7, 7)
    GPT_OSS = 4  # gates and ups alternate; g = min(gate, 7): g * sigmoid(1.702 g) * (clamp(up) + 1)
    RELU_SQUARED = 5  # no gate


@dataclass(frozen=True)
class Experts:
    up: Tensor  # [experts, 2 * inner, hidden], or [experts, inner, hidden] without a gate
    down: Tensor  # [experts, hidden, inner]
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: ExpertActivation


@dataclass(frozen=True)
class Decay:
    """A head's step is softplus(dt + dt_bias), and its state decays by exp(rate * step)."""

    rate: Tensor  # float32 [heads], negative
    dt_bias: Tensor  # float32 [heads]


@dataclass(frozen=True)
class AttentionOptions:
    """One layer's variant of causal attention."""

    scale: float
    window: int = 0  # tokens that a query sees, itself included; 0 for all
    soft_cap: float = 0.0  # scores become soft_cap * tanh(score / soft_cap); 0 for none
    sinks: Tensor | None = None  # float32 [heads]: one more logit in each head's softmax
    alibi_slopes: Tensor | None = None  # float32 [heads]


class Ops(Protocol):
    """`ReferenceOps` defines each result.

    A cache is [blocks, kv_heads, block_size, head_size + value_size]. How a device arranges the
    last two dimensions is its own affair. With `Capabilities.separate_keys_and_values`, an
    attention layer's cache is a pair of tensors instead.
    """

    def cache_tiles(self, cache: Any, tokens: int) -> tuple[Tensor, ...]:
        """Views of a whole cache, each [blocks, block_size / tokens, kv_heads, ...].

        A tile is one head's share of `tokens` tokens, the device's `block_size_multiple`. It can
        be copied to any other tile, whatever the block size.
        """

    def plan_attention(self, step: StepPlan, group: GroupPlan) -> Any:
        """Prepare, once per step, whatever the group's layers need. They get it as `plan`."""

    def write_kv_cache(self, cache: Tensor, key: Tensor, value: Tensor, plan: Any) -> None:
        """Store `key` and `value`, [tokens, kv_heads, size], in the step's slots."""

    def paged_attention(
        self, out: Tensor, query: Tensor, cache: Tensor, plan: Any, options: AttentionOptions
    ) -> None:
        """Attend `query`, [tokens, heads, head_size], to a cache that holds the step's keys."""

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        residual: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> Tensor:
        """Normalise `x`. With a `residual`, add `x` to it in place and normalise that instead."""

    def rotary_embedding(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin: Tensor,
        head_size: int,
        neox_style: bool,
    ) -> None:
        """Rotate heads in place. A row of `cos_sin` holds a position's cosines, then its sines."""

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        """The activation of the first half of the last dimension, times the second half."""

    def write_latent_cache(self, cache: Tensor, latent: Tensor, plan: Any) -> None:
        """Store `latent`, [tokens, size], in a cache of [blocks, 1, block_size, size]."""

    def latent_attention(
        self, query: Tensor, cache: Tensor, plan: Any, scale: float, value_size: int
    ) -> Tensor:
        """Causal attention of all heads to the latents, whose first `value_size` are the values."""

    def prepare_linear(self, weight: Tensor, bias: Tensor | None) -> Any:
        """Take `weight`, [outputs, inputs], into the device's own form. The caller drops it."""

    def quantize(self, weight: Tensor, bits: int) -> IntegerWeight:
        """Round `weight` to 8 or 4 bits, with an int8 scale for each 32 inputs of an output."""

    def prepare_integer_linear(self, weight: IntegerWeight, bias: Tensor | None) -> Any:
        """As `prepare_linear`. The device may round what it multiplies with to 8 bits too."""

    def linear(self, x: Tensor, prepared: Any) -> Tensor: ...

    def weight_rows(self, prepared: Any, indices: Tensor) -> Tensor:
        """Rows of a prepared weight, for an embedding that is tied to the output head."""

    def prepare_head_linear(self, weight: Tensor) -> Any:
        """`weight` is [heads, outputs, inputs]: a matrix for each head."""

    def head_linear(self, x: Tensor, prepared: Any) -> Tensor:
        """From [tokens, heads, inputs] to [tokens, heads, outputs]."""

    def prepare_experts(self, experts: Experts) -> Any: ...

    def prepare_integer_experts(self, experts: Experts, bits: int) -> Any:
        """As `prepare_experts`, with each matrix rounded by `quantize`."""

    def mix_experts(self, x: Tensor, prepared: Any, chosen: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum of experts. `chosen` (int64) and `weights` (float32) are
        [tokens, experts per token]."""

    def plan_recurrence(self, step: StepPlan, group: StatePlan) -> Any:
        """As `plan_attention`, for the three ops below. Any stride may part a state's slots."""

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, plan: Any
    ) -> Tensor:
        """SiLU of a convolution along each request's tokens, channel by channel.

        `x` is [tokens, channels] and `weight` is [width, channels], oldest tap first. `state`,
        [slots, width - 1, channels], holds the latest inputs.
        """

    def gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        state: Tensor,
        plan: Any,
    ) -> Tensor:
        """Gated DeltaNet's recurrence, with its query and key norms and its gates' activations.

        `query` and `key` are [tokens, key_heads, key_size], `value` is [tokens, heads, value_size],
        `dt` and `beta` are [tokens, heads], and `state` is float32
        [slots, heads, key_size, value_size].
        """

    def mamba2_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        decay: Decay,
        skip: Tensor,
        state: Tensor,
        plan: Any,
    ) -> Tensor:
        """Mamba2's selective scan.

        `x` is [tokens, heads, head_size], `b` and `c` are [tokens, groups, state_size], `dt` is
        [tokens, heads], `skip` is float32 [heads], and `state` is float32
        [slots, heads, state_size, head_size].
        """

"""The operations that a device provides to the model's layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.low_rank import LowRankOps
from backend_plugin.core.plan import GroupPlan, StatePlan, StepPlan
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.core.sampling import SamplingOps
from backend_plugin.core.transfers import TransferOps

NO_KEY = -1  # an unused place in what `Ops.choose_keys` returns


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2


class ExpertActivation(IntEnum):
    """The first three compute `Activation`(gate) * up, where the gates precede the ups."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    CLAMPED_SILU = 3  # min(silu(gate), 7) * clamp(up, -7, 7)
    GPT_OSS = 4  # gates and ups alternate; g = min(gate, 7): g * sigmoid(1.702 g) * (clamp(up) + 1)
    RELU_SQUARED = 5  # no gate


class Gating(IntEnum):
    """The function of its gate that a gated norm multiplies by, before or after it normalises."""

    SILU_BEFORE = 0
    SILU_AFTER = 1
    SIGMOID_AFTER = 2


@dataclass(frozen=True)
class Routing:
    """How a router's logits become a token's experts."""

    choices: int
    softmax: bool  # otherwise each expert's score is the sigmoid of its logit
    # float32 [experts]. It affects which experts are chosen, but not their weights.
    bias: Tensor | None = None
    # The experts form equal groups, and only the best groups compete. A group counts as its best
    # expert or, with a bias, as the sum of its best two.
    groups: int = 1
    kept_groups: int = 1
    renormalize: bool = False  # whether the chosen scores are divided by their sum
    scale: float = 1.0


@dataclass(frozen=True)
class Experts:
    """The floating-point weights of one mixture-of-experts layer."""

    up: Tensor  # [experts, 2 * inner, hidden], or [experts, inner, hidden] without a gate
    down: Tensor  # [experts, hidden, inner]
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: ExpertActivation


@dataclass(frozen=True)
class QuantizedExperts:
    """The counterpart of `Experts` for quantized weights.

    `up` and `down` each yield `count` matrices of one shape and format, though the two formats may
    differ. They may be generators, so that a device can pack each matrix before the next exists.
    """

    count: int
    up: Iterable[QuantizedWeight]
    down: Iterable[QuantizedWeight]
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: ExpertActivation


@dataclass(frozen=True)
class Decay:
    """At each token, a head's state is multiplied by exp(rate * softplus(dt + dt_bias))."""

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


class Ops(LowRankOps, SamplingOps, TransferOps, Protocol):
    """A device's ops. Subclass `ReferenceOps`, which defines each result, to implement them.

    A `prepare_*` op runs once, while the model loads, and returns a weight in whatever form the
    device's other ops want. A `plan_*` op runs once per step, and returns the attention metadata
    that the layers' ops receive as `plan`.

    A KV cache is [blocks, kv_heads, block_size, head_size + value_size]. A device may arrange the
    last two dimensions as it likes. With `Capabilities.separate_keys_and_values`, an
    attention layer's cache is a pair of tensors instead.
    """

    def cache_tiles(self, cache: Any, tokens: int) -> tuple[Tensor, ...]:
        """Return views of a whole cache, each [blocks, block_size / tokens, kv_heads, ...].

        `tokens` is the device's `block_size_multiple`, and a cache tile is one head's keys and
        values for that many tokens. KV transfer copies a tile onto any other, so its contents
        must not depend on its position or on the block size.
        """

    def plan_attention(self, step: StepPlan, group: GroupPlan) -> Any:
        """Build the attention metadata that the layers of one KV cache group share."""

    def write_kv_cache(self, cache: Tensor, key: Tensor, value: Tensor, plan: Any) -> None:
        """Store `key` and `value`, [tokens, kv_heads, size], in the step's slots."""

    def paged_attention(
        self, out: Tensor, query: Tensor, cache: Tensor, plan: Any, options: AttentionOptions
    ) -> None:
        """Attend `query`, [tokens, heads, head_size], to a cache that holds the step's keys."""

    def lookahead_attention(
        self,
        out: Tensor,
        query: Tensor,
        cache: Tensor,
        lookahead: Tensor,
        plan: Any,
        options: AttentionOptions,
    ) -> None:
        """`paged_attention` in which tokens also see later keys, for the capability of this name.

        `lookahead`, int32 [tokens], says how many. They are in the same step, and a token sees at
        least as far as the one before it. A window still counts back from the token itself.
        """

    def plan_encoder_attention(self, starts: NDArray[np.int32], tokens: int) -> Any:
        """Build the metadata of a ragged batch, for `encoder_attention`.

        `starts` holds each sequence's first row, and then the end of the last. On a device with
        static shapes, the rest of the `tokens` rows are padding.
        """

    def encoder_attention(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        plan: Any,
        scale: float,
        window: int = 0,
    ) -> None:
        """Attend each token to its whole sequence, with no cache and no causal mask.

        The tensors are [tokens, heads, size], and `key` and `value` may have fewer heads. With a
        `window`, a token sees only the keys that are less than that many positions away.
        """

    def layer_norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        """Normalise the last dimension of `x` to a mean of 0 and a variance of 1."""

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        residual: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> Tensor:
        """Normalise `x`. With a `residual`, add `x` to it in place and normalise that instead."""

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gating: Gating
    ) -> Tensor:
        """Normalise each group of `x`, [..., groups, size], and scale it by `weight`.

        `gate` has the shape of `x`, and `weight` is [groups, size].
        """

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

    def multi_axis_rotary_embedding(
        self,
        positions: Tensor,
        axes: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin: Tensor,
        head_size: int,
        neox_style: bool,
    ) -> None:
        """M-RoPE. `positions` is [axes, tokens], and int64 `axes` gives each frequency its axis."""

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        """Activate the first half of the last dimension, and multiply it by the second half."""

    def write_latent_cache(self, cache: Tensor, latent: Tensor, plan: Any) -> None:
        """Store `latent`, [tokens, size], in a cache of [blocks, 1, block_size, size]."""

    def latent_attention(
        self, query: Tensor, cache: Tensor, plan: Any, scale: float, value_size: int
    ) -> Tensor:
        """Attend every head to the cached latents, as in multi-head latent attention (MLA).

        A token's latent is its key, and the first `value_size` elements are also its value.
        """

    def choose_keys(
        self, query: Tensor, weights: Tensor, cache: Tensor, plan: Any, count: int
    ) -> Tensor:
        """Find each token's `count` best keys, for `Capabilities.sparse_attention`.

        `write_latent_cache` has filled `cache` with the keys. A key's score is the sum over heads
        of weight * relu(query . key), for `query` [tokens, heads, size] and `weights`
        [tokens, heads]. Among equal scores the earliest keys win. The result is int32
        [tokens, count]: positions up to the token's own in ascending order, and then `NO_KEY`.
        """

    def sparse_latent_attention(
        self, query: Tensor, cache: Tensor, chosen: Tensor, plan: Any, scale: float, value_size: int
    ) -> Tensor:
        """`latent_attention` over only the keys that `choose_keys` has `chosen` for each token."""

    def prepare_linear(self, weight: Tensor, bias: Tensor | None) -> Any:
        """Convert `weight`, [outputs, inputs], for `linear`. The caller then frees its copy."""

    def quantize(self, weight: Tensor, bits: int) -> IntegerWeight:
        """Round `weight` to 8 or 4 bits, with an int8 scale for each 32 inputs of an output."""

    def prepare_quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None) -> Any:
        """Convert a weight of any format for `linear`. By default it is dequantized."""

    def prepare_integer_linear(self, weight: IntegerWeight, bias: Tensor | None) -> Any:
        """Integer weights enter here, and by default go on to `prepare_quantized_linear`.

        A device that has only integer kernels overrides this op, and never sees another format.
        With integer weights, it may also quantize the activations to 8 bits.
        """

    def linear(self, x: Tensor, prepared: Any) -> Tensor: ...

    def weight_rows(self, prepared: Any, indices: Tensor) -> Tensor:
        """Look up rows of a prepared weight, for an embedding that is tied to the output head."""

    def prepare_head_linear(self, weight: Tensor) -> Any:
        """Convert `weight`, [heads, outputs, inputs], for `head_linear`."""

    def head_linear(self, x: Tensor, prepared: Any) -> Tensor:
        """Multiply each head of `x`, [tokens, heads, inputs], by that head's own matrix."""

    def prepare_experts(self, experts: Experts) -> Any: ...

    def prepare_quantized_experts(self, experts: QuantizedExperts) -> Any:
        """Convert experts of any format for `mix_experts`. By default they are dequantized."""

    def prepare_integer_experts(self, experts: Experts, bits: int) -> Any:
        """Round each matrix with `quantize`, and by default call `prepare_quantized_experts`."""

    def choose_experts(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Turn `logits`, [tokens, experts], into the `chosen` and `weights` of `mix_experts`.

        The best expert comes first. A device may choose any among equal ones.
        """

    def mix_experts(self, x: Tensor, prepared: Any, chosen: Tensor, weights: Tensor) -> Tensor:
        """Return each token's weighted sum of the outputs of its experts.

        `chosen` (int64) and `weights` (float32) are [tokens, experts per token].
        """

    def mix_expert_share(
        self, x: Tensor, prepared: Any, chosen: Tensor, weights: Tensor, share: range, total: int
    ) -> Tensor:
        """`mix_experts` for a rank that has only `share` of the `total` experts.

        A choice of any other expert adds nothing. `Capabilities.expert_parallel` enables its use.
        """

    def plan_recurrence(self, step: StepPlan, group: StatePlan) -> Any:
        """Build the attention metadata of a recurrent cache group, for the ops below.

        Their `state` is a view into the cache, and its slots need not be adjacent in memory. An
        op must therefore follow the stride of the first dimension.
        """

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, plan: Any
    ) -> Tensor:
        """Return the SiLU of a convolution along each request's tokens, channel by channel.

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

    def general_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        beta_scale: float,
        state: Tensor,
        plan: Any,
    ) -> Tensor:
        """`gated_delta_rule` with two more freedoms, for `Capabilities.general_delta_rule`.

        An update's strength is `beta_scale` * sigmoid(`beta`). And each of a key's elements may
        decay at its own pace: `dt` is [tokens, heads, n], and both tensors of `decay` broadcast
        to [heads, n], where n is 1 or `key_size`.
        """

    def mamba1_scan(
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
        """Mamba1's selective scan, for `Capabilities.mamba1_scan`. It has channels, but no heads.

        `x` and `dt` are [tokens, channels], and `b` and `c` are [tokens, state_size]. In float32,
        `decay.rate` is [state_size, channels], `decay.dt_bias` and `skip` are [channels], and
        `state` is [slots, state_size, channels].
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

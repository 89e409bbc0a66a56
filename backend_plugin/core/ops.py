"""The operations that a device provides to the model's layers."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

from torch import Tensor

from backend_plugin.core.plan import GroupPlan, StepPlan


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2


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
    last two dimensions is its own affair.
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

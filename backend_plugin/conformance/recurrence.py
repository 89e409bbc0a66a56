"""Random problems for the recurrent ops, to run on any device's ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backend_plugin.conformance.rig import random_tensor
from backend_plugin.core.ops import Decay, Ops
from backend_plugin.core.plan import NO_SLOT, Phase, StatePlan
from backend_plugin.runner.batch import Span, plan_spans

RECURRENT_OPS = ["causal_conv1d", "gated_delta_rule", "mamba2_scan"]


@dataclass(frozen=True)
class Piece:
    """One request's share of a step: a range of the layer's tokens."""

    start: int
    stop: int
    read: int
    writes: dict[int, int]  # from a token to the slot for the state after it
    phase: Phase = Phase.CHUNK


@dataclass
class RecurrentLayer:
    """The convolution and Mamba1 have `heads * value_size` channels."""

    op: str
    tokens: int
    dtype: torch.dtype = torch.bfloat16
    key_heads: int = 2
    group: int = 2
    key_size: int = 16
    value_size: int = 40
    width: int = 4
    biased: bool = True
    decays_by_row: bool = True  # for the general delta rule

    def __post_init__(self) -> None:
        self.heads = self.key_heads * self.group
        self.channels, keys = self.heads * self.value_size, self.key_heads * self.key_size
        self._sizes = [self.channels, keys, keys, self.heads, self.heads]
        self.inputs = random_tensor(self.tokens, sum(self._sizes), dtype=self.dtype)
        if self.op.startswith("mamba"):  # nothing normalises its keys and queries
            self.inputs[:, self.channels : self.channels + 2 * keys] *= self.key_size**-0.5

    def state_form(self) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of one slot."""
        if self.op == "causal_conv1d":
            return (self.width - 1, self.channels), self.dtype
        if self.op == "mamba1_scan":
            return (self.key_size, self.channels), torch.float32
        return (self.heads, self.key_size, self.value_size), torch.float32

    def step(self, ops: Ops, state: Tensor, pieces: Sequence[Piece]) -> tuple[Tensor, ...]:
        """Each piece's output."""
        spans = [Span([0] * (one.stop - one.start), one.start, one.phase, []) for one in pieces]
        writes = [
            piece.writes.get(token, NO_SLOT)
            for piece in pieces
            for token in range(piece.start, piece.stop)
        ]
        reads = [piece.read for piece in pieces]
        step = plan_spans(spans, {})
        step.groups[0] = group = StatePlan(np.array(reads, np.int32), np.array(writes, np.int32))
        inputs = torch.cat([self.inputs[piece.start : piece.stop] for piece in pieces])
        arguments = self._arguments(inputs.to(state.device))
        out = getattr(ops, self.op)(*arguments, state, ops.plan_recurrence(step, group))
        return out.split([len(span.token_ids) for span in spans])

    def _arguments(self, inputs: Tensor) -> tuple[Any, ...]:
        x, query, key, dt, beta = inputs.split(self._sizes, 1)
        if self.op == "causal_conv1d":
            taps = random_tensor(self.width + 1, self.channels, dtype=self.dtype, seed=1, scale=0.5)
            taps = taps.to(x.device)
            return x, taps[1:], taps[0] if self.biased else None
        value = x.unflatten(1, (self.heads, -1))
        query, key = (part.unflatten(1, (self.key_heads, -1)) for part in (query, key))
        rate, dt_bias = -torch.logspace(-2, 1, self.heads), torch.linspace(-3, 1, self.heads)
        decay = Decay(rate.to(x.device), dt_bias.to(x.device))
        if self.op == "mamba1_scan":
            ramp = torch.linspace(-3, 1, self.channels).to(x.device)
            rates = -torch.logspace(-2, 1, self.key_size).to(x.device)[:, None] * (ramp + 4)
            steps = dt.repeat(1, self.value_size)
            return x, key[:, 0], query[:, 0], steps, Decay(rates, ramp), ramp.flip(0)
        if self.op == "general_delta_rule":
            offsets = torch.linspace(-2, 2, self.key_size if self.decays_by_row else 1).to(x.device)
            by_element = Decay(decay.rate[:, None], decay.dt_bias[:, None] + offsets)
            dt = dt[..., None] * offsets.to(dt.dtype)
            return query, key, value, dt, beta, by_element, 2.0
        if self.op == "gated_delta_rule":
            return query, key, value, dt, beta, decay
        return value, key, query, dt, decay, torch.linspace(-1, 2, self.heads).to(x.device)

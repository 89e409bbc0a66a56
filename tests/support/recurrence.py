"""Random problems for the three recurrent ops, to run on any device's ops."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from backend_plugin.core.ops import Decay
from backend_plugin.core.plan import NO_SLOT, StatePlan
from tests.support.numerics import random_tensor

RECURRENT_OPS = ["causal_conv1d", "gated_delta_rule", "mamba2_scan"]


@dataclass(frozen=True)
class Piece:
    """One request's share of a step: a range of the layer's tokens."""

    start: int
    stop: int
    read: int
    writes: dict[int, int]  # from a token to the slot for the state after it


@dataclass
class RecurrentLayer:
    """The convolution has `heads * value_size` channels."""

    op: str
    tokens: int
    dtype: torch.dtype = torch.bfloat16
    key_heads: int = 2
    group: int = 2
    key_size: int = 16
    value_size: int = 40
    width: int = 4
    biased: bool = True

    def __post_init__(self):
        self.heads = self.key_heads * self.group
        self.channels, keys = self.heads * self.value_size, self.key_heads * self.key_size
        self._sizes = [self.channels, keys, keys, self.heads, self.heads]
        self.inputs = random_tensor(self.tokens, sum(self._sizes), dtype=self.dtype)
        if self.op == "mamba2_scan":  # nothing normalises its keys and queries
            self.inputs[:, self.channels : self.channels + 2 * keys] *= self.key_size**-0.5

    def new_state(self, slots, filled=()):
        """Slots lie apart, as in a shared page. All but the `filled` ones hold NaN."""
        if self.op == "causal_conv1d":
            shape, dtype = (self.width - 1, self.channels), self.dtype
        else:
            shape, dtype = (self.heads, self.key_size, self.value_size), torch.float32
        pages = torch.full((slots, math.prod(shape) + 5), math.nan, dtype=dtype)
        state = pages[:, 3:-2].unflatten(1, shape)
        for slot in filled:
            state[slot] = random_tensor(*shape, dtype=dtype, seed=slot)
        return state

    def step(self, ops, state, pieces):
        """Each piece's output."""
        lengths = [piece.stop - piece.start for piece in pieces]
        writes = [
            piece.writes.get(token, NO_SLOT)
            for piece in pieces
            for token in range(piece.start, piece.stop)
        ]
        plan = ops.plan_recurrence(
            SimpleNamespace(query_starts=np.cumsum([0, *lengths], dtype=np.int32)),
            StatePlan(np.int32([piece.read for piece in pieces]), np.int32(writes)),
        )
        inputs = torch.cat([self.inputs[piece.start : piece.stop] for piece in pieces])
        out = getattr(ops, self.op)(*self._arguments(inputs), state, plan)
        return out.split(lengths)

    def _arguments(self, inputs):
        x, query, key, dt, beta = inputs.split(self._sizes, 1)
        if self.op == "causal_conv1d":
            taps = random_tensor(self.width + 1, self.channels, dtype=self.dtype, seed=1, scale=0.5)
            return x, taps[1:], taps[0] if self.biased else None
        value = x.unflatten(1, (self.heads, -1))
        query, key = (part.unflatten(1, (self.key_heads, -1)) for part in (query, key))
        decay = Decay(-torch.logspace(-2, 1, self.heads), torch.linspace(-3, 1, self.heads))
        if self.op == "gated_delta_rule":
            return query, key, value, dt, beta, decay
        return value, key, query, dt, decay, torch.linspace(-1, 2, self.heads)

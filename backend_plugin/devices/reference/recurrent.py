"""The definition of the recurrent ops, one token at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.ops import Decay
from backend_plugin.core.plan import NO_SLOT, StatePlan, StepPlan

_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class RecurrentBatch:
    """The attention metadata of one recurrent cache group, as device tensors and as lists."""

    query_starts: Tensor
    read_slots: Tensor
    write_slots: Tensor
    spans: list[tuple[int, int]]
    reads: list[int]
    writes: list[int]


class RecurrentOps:
    device: torch.device

    def plan_recurrence(self, step: StepPlan, group: StatePlan) -> RecurrentBatch:
        arrays = (step.query_starts, group.read_slots, group.write_slots)
        starts, reads, writes = (torch.from_numpy(array).to(self.device) for array in arrays)
        spans = list(pairwise(step.query_starts.tolist()))
        return RecurrentBatch(
            starts, reads, writes, spans, group.read_slots.tolist(), group.write_slots.tolist()
        )

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, plan: RecurrentBatch
    ) -> Tensor:
        def advance(latest: Tensor, token: int) -> tuple[Tensor, Tensor]:
            window = torch.cat([latest, x[token, None]])
            total = (window.float() * weight).sum(0)
            return window[1:], functional.silu(total if bias is None else total + bias)

        return _scan(advance, state, plan).to(x.dtype)

    def gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        state: Tensor,
        plan: RecurrentBatch,
    ) -> Tensor:
        per_head = Decay(decay.rate[:, None], decay.dt_bias[:, None])
        return RecurrentOps.general_delta_rule(
            self, query, key, value, dt[..., None], beta, per_head, 1.0, state, plan
        )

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
        plan: RecurrentBatch,
    ) -> Tensor:
        heads = value.shape[1]
        queries = _per_head(unit_length(query), heads) * query.shape[2] ** -0.5
        keys = _per_head(unit_length(key), heads)

        def advance(memory: Tensor, token: int) -> tuple[Tensor, Tensor]:
            kept = (decay.rate * functional.softplus(dt[token].float() + decay.dt_bias)).exp()
            strength = beta_scale * beta[token].float().sigmoid()
            memory = memory * kept[..., None]
            error = value[token] - (keys[token] * memory).sum(1)
            memory += keys[token] * (strength[:, None] * error)[:, None]
            return memory, (queries[token] * memory).sum(1)

        return _scan(advance, state, plan).to(value.dtype)

    def mamba1_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        decay: Decay,
        skip: Tensor,
        state: Tensor,
        plan: RecurrentBatch,
    ) -> Tensor:
        steps = functional.softplus(dt.float() + decay.dt_bias)

        def advance(memory: Tensor, token: int) -> tuple[Tensor, Tensor]:
            step = steps[token]
            memory = memory * (decay.rate * step).exp() + b[token, :, None] * (step * x[token])
            return memory, (c[token, :, None] * memory).sum(0) + skip * x[token]

        return _scan(advance, state, plan).to(x.dtype)

    def mamba2_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        decay: Decay,
        skip: Tensor,
        state: Tensor,
        plan: RecurrentBatch,
    ) -> Tensor:
        writers, readers = _per_head(b.float(), x.shape[1]), _per_head(c.float(), x.shape[1])
        steps = functional.softplus(dt.float() + decay.dt_bias)
        kept, inputs = (decay.rate * steps).exp(), x * steps[..., None]

        def advance(memory: Tensor, token: int) -> tuple[Tensor, Tensor]:
            memory = memory * kept[token, :, None, None] + writers[token] * inputs[token, :, None]
            return memory, (readers[token] * memory).sum(1) + skip[:, None] * x[token]

        return _scan(advance, state, plan).to(x.dtype)


def _scan(
    advance: Callable[[Tensor, int], tuple[Tensor, Tensor]], state: Tensor, plan: RecurrentBatch
) -> Tensor:
    """`advance` maps a state and a token's index to the next state and that token's output."""
    outputs = []
    for (start, stop), source in zip(plan.spans, plan.reads, strict=True):
        current = torch.zeros_like(state[0]) if source == NO_SLOT else state[source]
        for token in range(start, stop):
            current, output = advance(current, token)
            outputs.append(output)
            if plan.writes[token] != NO_SLOT:
                state[plan.writes[token]] = current
    return torch.stack(outputs)


def unit_length(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * (wide.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _per_head(x: Tensor, heads: int) -> Tensor:
    """Expand [tokens, groups, size] to [tokens, heads, size, 1]. Adjacent heads share a group."""
    return x.repeat_interleave(heads // x.shape[1], 1).unsqueeze(3)

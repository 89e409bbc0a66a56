"""Sets up each case on a device's ops. A setup returns the call, which takes a running number."""

from collections.abc import Callable
from functools import singledispatch

import numpy as np
import torch
from torch import Tensor

from backend_plugin.core.ops import Decay, ExpertActivation, Experts, Ops
from backend_plugin.core.plan import NO_SLOT, GroupPlan, StatePlan, StepPlan
from backend_plugin.devices.cpu.huge_pages import HugePages
from benchmarks.model_ops_cases import Case, Conv, GatedDelta, Latent, Linears, Mamba2, Mixture

Call = Callable[[int], Tensor]
_BLOCK_SIZE = 64


@singledispatch
def set_up(case: Case, ops: Ops) -> Call:
    raise NotImplementedError(case)


@set_up.register
def _linears(case: Linears, ops: Ops) -> Call:
    rows, weights = case.inputs()
    copies = [[ops.prepare_linear(weight, None) for weight in weights] for _ in range(case.copies)]
    return lambda turn: list(map(ops.linear, rows, copies[turn % len(copies)]))[-1]


@set_up.register
def _conv(case: Conv, ops: Ops) -> Call:
    x, weight, states = case.inputs()
    states, plans = _as_cache(states), _state_plans(case, ops)
    return lambda turn: ops.causal_conv1d(x, weight, None, states, plans[turn % len(plans)])


@set_up.register
def _gated_delta(case: GatedDelta, ops: Ops) -> Call:
    arguments = (*case.inputs(), Decay(*case.decay()), _as_cache(case.matrices()))
    plans = _state_plans(case, ops)
    return lambda turn: ops.gated_delta_rule(*arguments, plans[turn % len(plans)])


@set_up.register
def _mamba2(case: Mamba2, ops: Ops) -> Call:
    c, b, x, dt, _ = case.inputs()
    layer = (Decay(*case.decay()), torch.ones(case.heads), _as_cache(case.matrices()))
    plans = _state_plans(case, ops)
    return lambda turn: ops.mamba2_scan(x, b, c, dt, *layer, plans[turn % len(plans)])


@set_up.register
def _mixture(case: Mixture, ops: Ops) -> Call:
    (x, up, down), routes = case.inputs(), case.routes()
    experts = ops.prepare_experts(Experts(up, down, None, None, ExpertActivation.SILU))
    return lambda turn: ops.mix_experts(x, experts, *routes[turn % len(routes)])


@set_up.register
def _latent(case: Latent, ops: Ops) -> Call:
    query, latents, keys, values = case.inputs()
    tables, positions = case.block_tables(_BLOCK_SIZE), torch.arange(case.seq_len)
    cache = HugePages().empty((tables.numel(), 1, _BLOCK_SIZE, case.size), query.dtype)
    step, plans, written = _step(case, case.seq_len), [], latents.repeat(case.requests, 1)
    for table in tables:
        slots = table[:, positions // _BLOCK_SIZE] * _BLOCK_SIZE + positions % _BLOCK_SIZE
        group = GroupPlan(_BLOCK_SIZE, table.numpy(), slots.flatten().numpy())
        plans.append(ops.plan_attention(step, group))
        ops.write_latent_cache(cache, written, plans[-1])
    into_latent, out_of_latent = ops.prepare_head_linear(keys.mT), ops.prepare_head_linear(values)
    plain, rotary = query.tensor_split([case.head_size], 2)

    def attend(turn: int) -> Tensor:
        absorbed = torch.cat([ops.head_linear(plain, into_latent), rotary], 2)
        plan = plans[turn % len(plans)]
        mixed = ops.latent_attention(absorbed, cache, plan, case.scale, case.rank)
        return ops.head_linear(mixed, out_of_latent)

    return attend


def _as_cache(states: Tensor) -> Tensor:
    """In huge pages, as the device allocates its cache."""
    return HugePages().empty(states.shape, states.dtype).copy_(states)


def _step(case: Case, seq_len: int) -> StepPlan:
    """With only the fields that ops read."""
    unread, lengths = np.zeros(0, np.int64), np.full(case.requests, seq_len, np.int32)
    return StepPlan((), unread, unread, case.query_starts().numpy(), lengths, {})


def _state_plans(case: Case, ops: Ops) -> list[object]:
    step, plans = _step(case, case.new_tokens), []
    for slots in case.slots():
        writes = np.full(case.tokens, NO_SLOT, np.int32)
        writes[step.query_starts[1:] - 1] = slots.numpy()
        plans.append(ops.plan_recurrence(step, StatePlan(slots.numpy(), writes)))
    return plans

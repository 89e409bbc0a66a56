"""The ops that keep no state: norms, rotary embeddings, activations, linear layers and experts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from backend_plugin.conformance.case import Case, Results, against_reference
from backend_plugin.conformance.rig import Rig, random_tensor
from backend_plugin.core.ops import Activation, ExpertActivation, Experts, Gating, Routing

_TOKENS = 37
_HIDDEN = 256
_EXPERTS = 5


def layer_cases() -> Iterator[Case]:
    cases = {
        "rms_norm": {
            "plain": partial(_norm),
            "residual": partial(_norm, residual=True),
            "residual, weight offset": partial(_norm, residual=True, offset=1.0),
            "no weight": partial(_norm, weighted=False),
            "each head of a fused projection": partial(_head_norm),
        },
        "layer_norm": {
            "weight and bias": partial(_layer_norm, True),
            "no weight, no bias": partial(_layer_norm, False),
        },
        "gated_rms_norm": {
            **{kind.name: partial(_gated_norm, kind, 4) for kind in Gating},
            "SILU_AFTER, one group": partial(_gated_norm, Gating.SILU_AFTER, 1),
        },
        "rotary_embedding": {
            "NeoX, head 128": partial(_rotate, 128, 128, True),
            "GPT-J, head 128": partial(_rotate, 128, 128, False),
            "NeoX, 20 of head 80": partial(_rotate, 80, 20, True),
            "GPT-J, head 64, a head axis, no key": partial(_rotate_query),
        },
        "multi_axis_rotary_embedding": {"3 axes, 64 of head 128": partial(_rotate_by_axis)},
        "gated_activation": {kind.name: partial(_activate, kind) for kind in Activation},
        "linear": {
            "1 token": partial(_linear, (1,), _HIDDEN, 384, False),
            "bias": partial(_linear, (_TOKENS,), _HIDDEN, 384, True),
            "bias, odd sizes, a batch axis": partial(_linear, (2, 5), 75, 41, True),
        },
        "weight_rows": {"first, last and repeated": partial(_weight_rows)},
        "head_linear": {"4 heads, 128 to 512": partial(_head_linear)},
        "choose_experts": {
            "softmax, 8 of 128": partial(_choose_experts, Routing(8, True, renormalize=True)),
            "sigmoid, 4 of 128": partial(_choose_experts, Routing(4, False)),
            "sigmoid, a bias, 3 of 8 groups": partial(
                _choose_experts, Routing(6, False, groups=8, kept_groups=3, scale=2.5)
            ),
        },
        "mix_experts": {kind.name: partial(_mix_experts, kind) for kind in ExpertActivation},
        "mix_expert_share": {"experts 2 to 6 of 9": partial(_mix_share)},
    }
    for op, computations in cases.items():
        for name, compute in computations.items():
            yield against_reference(op, name, compute)


def _norm(rig: Rig, residual: bool = False, weighted: bool = True, offset: float = 0.0) -> Results:
    # Small enough for epsilon to count.
    x, stream = (rig.random(_TOKENS, _HIDDEN, scale=0.01) for _ in range(2))
    weight = rig.random(_HIDDEN) if weighted else None
    out = rig.ops.rms_norm(x, weight, 1e-4, stream if residual else None, offset)
    # Without a residual the input must not change, because the model keeps it as the residual.
    return {"the output": out, "the residual": stream if residual else x}


def _layer_norm(affine: bool, rig: Rig) -> Results:
    # Small enough for epsilon to count, and with a mean that is not zero.
    x = rig.random(_TOKENS, _HIDDEN, scale=0.01) + 0.02
    weight, bias = (rig.random(_HIDDEN) if affine else None for _ in range(2))
    return {"the output": rig.ops.layer_norm(x, weight, bias, 1e-4)}


def _head_norm(rig: Rig) -> Results:
    # Large enough for squares to overflow float16.
    heads = rig.random(_TOKENS, 6 * 128, scale=300)[:, 128:640].unflatten(1, (4, 128))
    return {"the output": rig.ops.rms_norm(heads, rig.random(128), 1e-6)}


def _gated_norm(gating: Gating, groups: int, rig: Rig) -> Results:
    x, gate = rig.random(_TOKENS, groups, 64, scale=0.01), rig.random(_TOKENS, groups, 96)[..., :64]
    return {"the output": rig.ops.gated_rms_norm(x, gate, rig.random(groups, 64), 1e-4, gating)}


def _rotation(rig: Rig, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions out of order, and a table of cosines and sines."""
    angles = torch.outer(torch.arange(300.0), 1e4 ** -(torch.arange(0, size, 2) / size))
    table = torch.cat([angles.cos(), angles.sin()], 1).to(rig.dtype)
    return rig.place(torch.arange(_TOKENS) * 299 % 300), rig.place(table)


def _rotate(head_size: int, rotary_size: int, neox_style: bool, rig: Rig) -> Results:
    fused = rig.random(_TOKENS, 8 * head_size)
    query, key, value = fused.split([4 * head_size, 2 * head_size, 2 * head_size], 1)
    positions, table = _rotation(rig, rotary_size)
    rig.ops.rotary_embedding(positions, query, key, table, head_size, neox_style)
    return {"the query": query, "the key": key, "the value beside them": value}


def _rotate_query(rig: Rig) -> Results:
    heads = rig.random(_TOKENS, 4, 192)
    positions, table = _rotation(rig, 64)
    rig.ops.rotary_embedding(positions, heads[..., 128:], None, table, 64, False)
    return {"the query": heads}


def _rotate_by_axis(rig: Rig) -> Results:
    query, key = rig.random(_TOKENS, 4 * 128), rig.random(_TOKENS, 128)
    positions, table = _rotation(rig, 64)
    positions = torch.stack([positions, positions.flip(0), positions // 3])
    axes = rig.place(torch.arange(32) % 3)
    rig.ops.multi_axis_rotary_embedding(positions, axes, query, key, table, 128, True)
    return {"the query": query, "the key": key}


def _choose_experts(routing: Routing, rig: Rig) -> Results:
    """A token's logits are distinct in every dtype, so that no choice is left to the device."""
    order = random_tensor(_TOKENS, 128, dtype=torch.float32).argsort(1)
    if routing.groups > 1:
        routing = replace(routing, bias=rig.place(random_tensor(128, dtype=torch.float32) / 8))
    chosen, weights = rig.ops.choose_experts(rig.place((order / 32 - 3).to(rig.dtype)), routing)
    by_expert = weights.new_zeros(_TOKENS, 128).scatter_(1, chosen, weights)
    return {"the weights, by expert": by_expert.to(rig.dtype)}


def _activate(activation: Activation, rig: Rig) -> Results:
    return {"the output": rig.ops.gated_activation(rig.random(_TOKENS, 2 * _HIDDEN), activation)}


def _linear(rows: tuple[int, ...], inputs: int, outputs: int, biased: bool, rig: Rig) -> Results:
    weight = rig.random(outputs, inputs, scale=inputs**-0.5)
    prepared = rig.ops.prepare_linear(weight, rig.random(outputs) if biased else None)
    return {"the output": rig.ops.linear(rig.random(*rows, inputs), prepared)}


def _weight_rows(rig: Rig) -> Results:
    prepared = rig.ops.prepare_linear(rig.random(100, _HIDDEN), None)
    return {"the output": rig.ops.weight_rows(prepared, rig.place(torch.tensor([99, 0, 17, 17])))}


def _head_linear(rig: Rig) -> Results:
    prepared = rig.ops.prepare_head_linear(rig.random(4, 512, 128, scale=128**-0.5))
    return {"the output": rig.ops.head_linear(rig.random(_TOKENS, 4, 192)[..., :128], prepared)}


def _experts(activation: ExpertActivation, rig: Rig) -> Experts:
    count, inner = _EXPERTS, 128
    up_size = inner if activation is ExpertActivation.RELU_SQUARED else 2 * inner
    biased = activation in (ExpertActivation.GPT_OSS, ExpertActivation.GELU)
    return Experts(
        # Large enough to reach the clamps.
        rig.random(count, up_size, _HIDDEN, scale=4 * _HIDDEN**-0.5),
        rig.random(count, _HIDDEN, inner, scale=0.1 * inner**-0.5),
        rig.random(count, up_size) if biased else None,
        rig.random(count, _HIDDEN) if biased else None,
        activation,
    )


def _mix_share(rig: Rig) -> Results:
    prepared = rig.ops.prepare_experts(_experts(ExpertActivation.SILU, rig))
    weights, chosen = map(
        rig.place, random_tensor(_TOKENS, 9, dtype=torch.float32).sigmoid().topk(2)
    )
    x, share = rig.random(_TOKENS, _HIDDEN), range(2, 2 + _EXPERTS)
    return {"the output": rig.ops.mix_expert_share(x, prepared, chosen, weights, share, 9)}


def _mix_experts(activation: ExpertActivation, rig: Rig) -> Results:
    experts = _experts(activation, rig)
    # No token chooses the last expert.
    weights, chosen = random_tensor(_TOKENS, _EXPERTS - 1, dtype=torch.float32).softmax(1).topk(2)
    x, prepared = rig.random(_TOKENS, _HIDDEN), rig.ops.prepare_experts(experts)
    return {"the output": rig.ops.mix_experts(x, prepared, rig.place(chosen), rig.place(weights))}

"""Trials that call our own op on the chip. Their known answer is the reference's, on the CPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.ops import Activation, ExpertActivation, Experts, QuantizedExperts, Routing
from backend_plugin.core.sampling import Draw
from backend_plugin.devices.reference.ops import ReferenceOps

_TOKENS, _SIZE, _EXPERTS = 4, 64, 4
_TOLERANCE = 0.05  # of the largest value, for bfloat16 sums and inputs that are rounded to 8 bits

Trial = Callable[[ReferenceOps], Tensor]


def agrees(trial: Trial, ops: ReferenceOps) -> bool:
    actual, expected = (
        trial(one).cpu().float() for one in (ops, ReferenceOps(torch.device("cpu")))
    )
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def _random(ops: ReferenceOps, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype, device="cpu").to(ops.device)


def _norm(ops: ReferenceOps, offset: float) -> Tensor:
    (x, residual), weight = _random(ops, 2, _TOKENS, _SIZE), _random(ops, _SIZE)
    outs = [ops.rms_norm(x, weight, 1e-6, stream, offset) for stream in (None, residual)]
    return torch.cat([*outs, residual])


def _rotate(ops: ReferenceOps) -> Tensor:
    heads, table = _random(ops, 2, 2, _TOKENS, _SIZE), _random(ops, _TOKENS, _SIZE // 2)
    positions = torch.arange(_TOKENS, device=ops.device).flip(0)
    for (query, key), neox_style in zip(heads, (True, False), strict=True):
        ops.rotary_embedding(positions, query, key, table, _SIZE, neox_style)
    return heads


def _route(ops: ReferenceOps) -> Tensor:
    logits, bias = _random(ops, _TOKENS, 16, dtype=torch.float32), _random(ops, 16).float()
    routings = Routing(3, True), Routing(3, False, bias, groups=4, kept_groups=2, renormalize=True)
    return torch.cat(
        [
            torch.zeros_like(logits).scatter(1, *ops.choose_experts(logits, routing))
            for routing in routings
        ]
    )


def _integers(ops: ReferenceOps, kind: str, outputs: int, seed: int = 0) -> IntegerWeight:
    bits, groups = {"int4": (4, 2), "int8_groups": (8, 2)}.get(kind, (8, 1))
    values = (_random(ops, outputs + seed, _SIZE)[:outputs].clamp(-3, 3) * 2 ** (bits - 3)).char()
    scales = (_random(ops, outputs, groups).abs() + 1) * 2.0**-bits
    zeros = _random(ops, outputs + 1, groups)[1:].char() if groups > 1 else None
    weight = IntegerWeight.evenly_spaced(
        torch.bfloat16, bits, values, scales, zeros, _SIZE // groups
    )
    return replace(weight, rounds_inputs=kind == "w8a8")


def _linear(ops: ReferenceOps, kind: str) -> Tensor:
    prepared = ops.prepare_quantized_linear(_integers(ops, kind, 32), _random(ops, 32))
    return ops.linear(_random(ops, _TOKENS, _SIZE), prepared)


def _mix(ops: ReferenceOps, prepared: object, dtype: torch.dtype, total: int = _EXPERTS) -> Tensor:
    weights, chosen = _random(ops, _TOKENS, total, dtype=torch.float32).softmax(1).topk(3)
    x = _random(ops, _TOKENS, _SIZE, dtype=dtype)
    if total == _EXPERTS:
        return ops.mix_experts(x, prepared, chosen, weights)
    return ops.mix_expert_share(x, prepared, chosen, weights, range(1, 1 + _EXPERTS), total)


def _experts(
    ops: ReferenceOps,
    dtype: torch.dtype = torch.bfloat16,
    activation: ExpertActivation = ExpertActivation.SILU,
    total: int = _EXPERTS,
) -> Tensor:
    up, down = (_random(ops, _EXPERTS, size, _SIZE, dtype=dtype) for size in (2 * _SIZE, _SIZE))
    biases = [_random(ops, *weight.shape[:2], dtype=dtype) for weight in (up, down)]
    experts = Experts(up / 2, down / _SIZE, biases[0], biases[1], activation)
    return _mix(ops, ops.prepare_experts(experts), dtype, total)


def _integer_experts(ops: ReferenceOps, kind: str) -> Tensor:
    up, down = (
        [_integers(ops, kind, size, seed) for seed in range(_EXPERTS)]
        for size in (2 * _SIZE, _SIZE)
    )
    experts = QuantizedExperts(_EXPERTS, up, down, None, None, ExpertActivation.SILU)
    return _mix(ops, ops.prepare_quantized_experts(experts), torch.bfloat16)


def _truncate(ops: ReferenceOps) -> Tensor:
    """Which tokens are kept, with and without a count."""
    logits = _random(ops, 2, 2, 2048, dtype=torch.float32) * 4
    for rows, top_k in zip(logits, (0, 5), strict=True):
        ops.choose_tokens(rows, [Draw(1, top_k, 0.9), Draw(1, top_k, 0.6)], keep_processed=True)
    return logits > -torch.inf


_KINDS = ("w8a8", "int8", "int4")

# A trial may use the ops of those before it.
TRIALS: dict[str, Trial] = {
    "rms_norm": partial(_norm, offset=0.0),
    "gemma_norm": partial(_norm, offset=1.0),
    "rope": _rotate,
    "swiglu": lambda ops: ops.gated_activation(_random(ops, _TOKENS, _SIZE), Activation.SILU),
    "router": _route,
    **{
        f"{name}_experts": partial(_experts, dtype=getattr(torch, name))
        for name in ("bfloat16", "float16", "float32")
    },
    "clipped_swiglu": partial(_experts, activation=ExpertActivation.GPT_OSS),
    "expert_share": partial(_experts, total=2 * _EXPERTS),
    **{kind: partial(_linear, kind=kind) for kind in (*_KINDS, "int8_groups")},
    **{f"{kind}_experts": partial(_integer_experts, kind=kind) for kind in _KINDS},
    "top_k_top_p": _truncate,
}

"""Cases for integer weights. All inputs are exact in 8 bits, so quantizing them loses nothing."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from backend_plugin.conformance.case import Case, Results, against_reference
from backend_plugin.conformance.rig import Rig, random_tensor
from backend_plugin.core.integers import GROUP_MULTIPLE, IntegerWeight
from backend_plugin.core.ops import ExpertActivation, Experts, QuantizedExperts

_TOKENS, _INPUTS, _OUTPUTS = 9, 128, 40


def integer_cases() -> Iterator[Case]:
    yield against_reference("quantize", "8 bits", _quantize)
    for bits in (4, 8):
        yield against_reference(
            "linear", f"{bits}-bit weights, zero points", partial(_linear, bits)
        )
    yield against_reference("linear", "quantized weights", _quantized_linear)
    yield against_reference("mix_experts", "8-bit weights", _mix_experts)
    yield against_reference("mix_experts", "two weight formats", _quantized_experts)


def _whole_numbers(*shape: int, least: int, most: int, seed: int = 0) -> Tensor:
    spread = random_tensor(*shape, dtype=torch.float32, seed=seed, scale=most / 2)
    return spread.round().clamp(least, most)


def _on_levels(rig: Rig, *shape: int, step: float, seed: int = 0) -> Tensor:
    levels = _whole_numbers(*shape, least=-127, most=127, seed=seed)
    levels[..., ::GROUP_MULTIPLE] = 127
    return rig.place((levels * step).to(rig.dtype))


def _quantize(rig: Rig) -> Results:
    return {
        "the weight": rig.ops.quantize(_on_levels(rig, _OUTPUTS, _INPUTS, step=2**-10), 8).dense()
    }


def _checkpoint_weight(rig: Rig, bits: int) -> IntegerWeight:
    half, groups = 2 ** (bits - 1), _INPUTS // 64
    values, zeros = (
        rig.place(_whole_numbers(_OUTPUTS, size, least=-half, most=half - 1, seed=size).char())
        for size in (_INPUTS, groups)
    )
    scales = rig.place(2.0 ** -(torch.arange(_OUTPUTS * groups) % 3 + bits).view(_OUTPUTS, groups))
    return IntegerWeight.evenly_spaced(rig.dtype, bits, values, scales, zeros, 64)


def _linear(bits: int, rig: Rig) -> Results:
    prepared = rig.ops.prepare_integer_linear(_checkpoint_weight(rig, bits), rig.random(_OUTPUTS))
    return _multiply(rig, prepared)


def _quantized_linear(rig: Rig) -> Results:
    prepare = rig.ops.prepare_quantized_linear
    return _multiply(rig, prepare(_checkpoint_weight(rig, 4), rig.random(_OUTPUTS)))


def _multiply(rig: Rig, prepared: object) -> Results:
    return {"the output": rig.ops.linear(_on_levels(rig, _TOKENS, _INPUTS, step=2**-6), prepared)}


def _mix_experts(rig: Rig) -> Results:
    """The inner size is 1, so each inner value sets its own scale and is also quantized exactly."""
    up, down = _on_levels(rig, 3, 2, _INPUTS, step=2**-10, seed=1), rig.random(3, _INPUTS, 1)
    prepared = rig.ops.prepare_integer_experts(
        Experts(up, down, None, None, ExpertActivation.SILU), 8
    )
    return _mix(rig, prepared)


def _quantized_experts(rig: Rig) -> Results:
    """The experts have one inner value, for the same reason as in `_mix_experts`."""

    def weight(bits: int, outputs: int, inputs: int, seed: int) -> IntegerWeight:
        most = 2 ** (bits - 1) - 1
        values = _whole_numbers(outputs, inputs, least=-most, most=most, seed=seed).char()
        scales = torch.full((outputs, 1), 2.0 ** -(bits + 2))
        return IntegerWeight.evenly_spaced(
            rig.dtype, bits, rig.place(values), rig.place(scales), None, 0
        )

    up = [weight(4, 2, _INPUTS, seed) for seed in (1, 2, 3)]
    down = [weight(8, _INPUTS, 1, seed) for seed in (4, 5, 6)]
    experts = QuantizedExperts(3, up, down, None, None, ExpertActivation.SILU)
    return _mix(rig, rig.ops.prepare_quantized_experts(experts))


def _mix(rig: Rig, prepared: object) -> Results:
    weights, chosen = random_tensor(_TOKENS, 3, dtype=torch.float32).softmax(1).topk(2)
    x = _on_levels(rig, _TOKENS, _INPUTS, step=2**-6)
    return {"the output": rig.ops.mix_experts(x, prepared, rig.place(chosen), rig.place(weights))}

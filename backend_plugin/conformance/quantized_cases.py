"""Cases for the formats of published checkpoints, at sizes that vendors' fused ops take.

Their inputs are random, so a device that rounds them to 8 bits has a larger error than in floats.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from backend_plugin.conformance.case import Case, Measurement, Results, compare
from backend_plugin.conformance.rig import Rig, random_tensor
from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.ops import ExpertActivation, QuantizedExperts
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.core.small_floats import Float8Weight

# E4M3, the coarsest type that inputs are rounded to, keeps 4 bits. A wrong layout gives over 1.
_LIMIT = 0.3
_TOKENS, _SIZE, _EXPERTS, _GROUP = 19, 256, 4, 128

_MakeWeight = Callable[[Rig, int, int], QuantizedWeight]  # of the outputs and a seed


def quantized_cases() -> Iterator[Case]:
    formats: dict[str, _MakeWeight] = {
        "W8A8": partial(_integers, 8, 1, True),
        "W8A16": partial(_integers, 8, 1, False),
        "W4A16, as in GPTQ and AWQ": partial(_integers, 4, _SIZE // _GROUP, False),
        "FP8": _float8,
    }
    for op, compute in (("linear", _linear), ("mix_experts", _experts)):
        for name, make in formats.items():
            yield Case(op, name, partial(_measure, partial(compute, make)))


def _measure(compute: Callable[[Rig], Results], rig: Rig) -> Measurement:
    return replace(compare(compute(rig), compute(rig.reference()), rig.dtype), limit=_LIMIT)


def _scales(rig: Rig, outputs: int, groups: int, spread: float) -> torch.Tensor:
    """They differ from group to group, and give a product of about 1 for codes of that spread."""
    steps = 1 + torch.arange(outputs * groups).view(outputs, groups) % 3
    return rig.place(steps / (2 * spread * _SIZE**0.5))


def _integers(
    bits: int, groups: int, rounds_inputs: bool, rig: Rig, outputs: int, seed: int
) -> QuantizedWeight:
    half = 2 ** (bits - 1)
    spread = random_tensor(outputs, _SIZE + groups, dtype=torch.float32, seed=seed, scale=half / 3)
    values, zeros = rig.place(spread.round().clamp(-half, half - 1).char()).tensor_split([_SIZE], 1)
    scales = _scales(rig, outputs, groups, half / 3)
    weight = IntegerWeight.evenly_spaced(
        rig.dtype, bits, values.contiguous(), scales, zeros // 2 if bits == 4 else None, _GROUP
    )
    return replace(weight, rounds_inputs=rounds_inputs)


def _float8(rig: Rig, outputs: int, seed: int) -> QuantizedWeight:
    """Some codes lie above 240, where Gaudi 2's own type ends."""
    values = random_tensor(outputs, _SIZE, dtype=torch.float32, seed=seed, scale=128)
    codes = rig.place(values.clamp(-448, 448).to(torch.float8_e4m3fn))
    scales = _scales(rig, outputs, 1, 128).repeat(1, _SIZE // _GROUP)
    return Float8Weight(rig.dtype, codes, scales, _GROUP)


def _linear(make: _MakeWeight, rig: Rig) -> Results:
    prepared = rig.ops.prepare_quantized_linear(make(rig, _SIZE, 0), rig.random(_SIZE))
    return {"the output": rig.ops.linear(rig.random(_TOKENS, _SIZE), prepared)}


def _experts(make: _MakeWeight, rig: Rig) -> Results:
    up, down = ([make(rig, n * _SIZE, 2 * i + n) for i in range(_EXPERTS)] for n in (2, 1))
    experts = QuantizedExperts(_EXPERTS, up, down, None, None, ExpertActivation.SILU)
    weights, chosen = random_tensor(_TOKENS, _EXPERTS, dtype=torch.float32).softmax(1).topk(2)
    x, prepared = rig.random(_TOKENS, _SIZE), rig.ops.prepare_quantized_experts(experts)
    return {"the output": rig.ops.mix_experts(x, prepared, rig.place(chosen), rig.place(weights))}

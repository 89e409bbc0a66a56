"""Tries the ops that some cards or some releases of the bridge lack, or have in another form.

Each trial is a tiny call with a known answer. An op that fails its trial is not used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.log import logger
from backend_plugin.core.small_floats import Float8Weight
from backend_plugin.devices.hpu.vendor import Bridge
from backend_plugin.devices.hpu.weights import (
    E4M3,
    Float8Matrix,
    FourBitMatrix,
    GroupedFloat8Matrix,
    moved,
)

_DTYPE = torch.bfloat16
_SIZE = 64
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
}
# Of the largest expected value. Rounding to bfloat16 explains up to a third of this.
_TOLERANCE = 0.025


@dataclass(frozen=True)
class Support:
    expert_activations: tuple[str, ...]  # those with which `mixture_of_experts` works
    float8: bool  # `cast_to_fp8_v2`, `fp8_gemm_v2`, and torch's conversion from FP8
    largest_float8: float
    four_bits: bool  # `convert_from_uint4`

    def describe(self) -> dict[str, str]:
        return {
            "mixture_of_experts": " ".join(self.expert_activations) or "no",
            "fp8_gemm_v2": f"up to {self.largest_float8:.0f}" if self.float8 else "no",
            "convert_from_uint4": "yes" if self.four_bits else "no",
        }


def try_ops(bridge: Bridge, device: torch.device) -> Support:
    def passes(trial: Callable[[Bridge, torch.device], bool], name: str) -> bool:
        try:
            if trial(bridge, device):
                return True
            problem = "its answer is wrong"
        except (RuntimeError, AttributeError) as error:  # the latter if there is no such op
            problem = str(error).partition("\n")[0]
        logger.info("This Gaudi does not run %s: %s", name, problem)
        return False

    return Support(
        expert_activations=tuple(
            name
            for name in _ACTIVATIONS
            if passes(partial(_mixes, activation=name), f"mixture_of_experts with {name}")
        ),
        float8=passes(_multiplies_float8, "the FP8 ops"),
        largest_float8=bridge.largest_float8(),
        four_bits=passes(_widens_four_bits, "convert_from_uint4"),
    )


def _random(*shape: int, seed: int) -> Tensor:
    """Even between -1 and 1, and on the host even while vLLM has made the card the default."""
    generator = torch.Generator().manual_seed(seed)
    return (2 * torch.rand(shape, generator=generator, device="cpu") - 1).to(_DTYPE).float()


def _mixes(bridge: Bridge, device: torch.device, activation: str) -> bool:
    """Two of four experts for each token, with the matrices in both orientations."""
    x = _random(8, _SIZE, seed=0)
    up, down = _random(4, 4 * _SIZE, _SIZE, seed=1) / 4, _random(4, _SIZE, 2 * _SIZE, seed=2)
    weights, chosen = _random(8, 4, seed=3).topk(2)
    gates, ups = torch.einsum("th,tkoh->tko", x, up[chosen]).chunk(2, 2)
    inner = _ACTIVATIONS[activation](gates) * ups
    expected = torch.einsum("tki,tkhi,tk->th", inner, down[chosen], weights)

    def mix(inputs_first: bool) -> Tensor:
        both = ((one.mT if inputs_first else one).to(_DTYPE).contiguous() for one in (up, down))
        own_up, own_down = (one.to(device).unbind() for one in both)
        rows, shares = (one.to(_DTYPE).to(device) for one in (x, weights))
        return bridge.mix_experts(
            rows, chosen.to(device), shares, own_up, own_down, activation, inputs_first
        )

    return _is_near(mix(False), expected) and _is_near(mix(True), expected)


def _multiplies_float8(bridge: Bridge, device: torch.device) -> bool:
    """The codes reach 448. Each input is 0 or its row's largest, and so is rounded exactly."""
    codes = (448 * _random(2 * _SIZE, _SIZE, seed=0)).to(E4M3)
    weight = Float8Weight(_DTYPE, codes, (2 + _random(2 * _SIZE, 1, seed=1)) / 2048, _SIZE)
    x = _random(8, _SIZE, seed=2).round() * _random(8, 1, seed=3)
    bias, floats = _random(2 * _SIZE, seed=4), weight.dense().float()
    whole = Float8Matrix.pack(weight, bridge.largest_float8())
    grouped = GroupedFloat8Matrix.pack(weight, bridge.largest_float8())
    rows, own_bias = (one.to(_DTYPE).to(device) for one in (x, bias))
    product = moved(whole, device).multiply(bridge, rows, own_bias)
    widened = moved(grouped, device).widen(bridge)
    return _is_near(product, x @ floats.T + bias) and _is_near(widened, floats)


def _widens_four_bits(bridge: Bridge, device: torch.device) -> bool:
    """Half of the codes are below their zero point, where unsigned arithmetic would wrap."""
    values, zeros = ((7 * _random(_SIZE, size, seed=size)).round().char() for size in (256, 2))
    scales = 2 + _random(_SIZE, 2, seed=0)
    weight = IntegerWeight.evenly_spaced(_DTYPE, 4, values, scales, zeros, 128)
    return _is_near(moved(FourBitMatrix.pack(weight), device).widen(bridge), weight.dense().T)


def _is_near(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    error = (actual.cpu().float() - expected).abs().max()
    return bool(error <= _TOLERANCE * expected.abs().max())

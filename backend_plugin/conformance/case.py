"""A case, and how far a result may lie from the reference's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from backend_plugin.conformance.rig import Rig

# The 16-bit limits allow for a kernel that also rounds its scores and partial sums. The float32
# limit allows for another order of summation, but catches GELU's tanh form used for the exact one.
LIMITS = {torch.bfloat16: 6e-2, torch.float16: 8e-3, torch.float32: 1e-4}


class MismatchError(Exception):
    """A result is wrong in a way that no number describes."""


@dataclass(frozen=True)
class Measurement:
    error: float
    limit: float
    detail: str  # where the error is greatest


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    measure: Callable[[Rig], Measurement]
    only_ops: bool = True  # false if it also builds a model, which inference mode would spoil


Results = dict[str, Tensor]  # each under the name that a failure message uses for it


def against_reference(op: str, name: str, compute: Callable[[Rig], Results]) -> Case:
    return Case(op, name, lambda rig: compare(compute(rig), compute(rig.reference()), rig.dtype))


def compare(actual: Results, expected: Results, dtype: torch.dtype) -> Measurement:
    """The model's `dtype` sets the limit even for a float32 state, whose inputs were rounded."""
    deviations = (_deviation(name, actual[name], wanted) for name, wanted in expected.items())
    error, detail = max(deviations)
    return Measurement(error, LIMITS[dtype], detail)


def require_form(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if not isinstance(tensor, Tensor):
        raise MismatchError(f"{name} is {type(tensor).__name__}, not a tensor")
    if (list(tensor.shape), tensor.dtype) != (list(shape), dtype):
        raise MismatchError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}"
        )


def _deviation(name: str, actual: Tensor, expected: Tensor) -> tuple[float, str]:
    """The largest relative error, and where it is.

    The tensor's RMS is added to each denominator, so that values near zero do not dominate.
    """
    require_form(name, actual, expected.shape, expected.dtype)
    actual, expected = actual.cpu().float(), expected.float()
    scale = expected.abs() + expected.square().mean().sqrt() + torch.finfo().tiny
    errors = ((actual - expected).abs() / scale).nan_to_num(math.inf, math.inf)
    index = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
    detail = f"{name} has {actual[index]:.6g} at {list(index)}, not {expected[index]:.6g}"
    return float(errors[index]), detail

"""Swaps recorded torch ops for ours that give the same bits.

A torch op between two of ours costs a return to Python, and a new entry into the thread pool.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.device import FLOATING_DTYPES
from backend_plugin.devices.cpu.replay.recorder import Call, Temporary


def with_native_op(call: Call) -> Call:
    """Returns the call itself if none of our ops can stand in for it."""
    if call.op is torch.ops.aten.add.Tensor and not call.kwargs:
        tensors = [*call.results, *call.args]
        forms = set(map(_form, tensors))
        if len(forms) == 1 and None not in forms:  # nothing is broadcast or converted
            return replace(call, op=torch.ops.backend_plugin.add.default, args=tensors, results=[])
    return call


def _form(value: Any) -> tuple[tuple[int, ...], torch.dtype] | None:
    """The shape and dtype of floats in contiguous rows, or None for anything else."""
    if not isinstance(value, Temporary | Tensor) or value.dtype not in FLOATING_DTYPES:
        return None
    strides = value.strides if isinstance(value, Temporary) else value.stride()
    return (tuple(value.shape), value.dtype) if strides[-1:] == (1,) else None

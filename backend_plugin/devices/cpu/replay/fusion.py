"""Folds an activation or an addition into the stores of the linear layer before it.

That saves a pass over the layer's output, and a barrier. The bits stay the same.
"""

from enum import IntEnum
from typing import Any

import torch

from backend_plugin.devices.cpu.replay.native_ops import Arithmetic
from backend_plugin.devices.cpu.replay.recorder import Call, Recording, Temporary, leaves

_ours = torch.ops.backend_plugin
_PANEL_OUTPUTS = 16  # kPanelOutputs


class Fusion(IntEnum):
    """As in csrc/linear/problem.h."""

    ACTIVATE = 0
    GATE = 1
    ADD = 2


def fused_calls(recording: Recording) -> list[Call]:
    calls = recording.calls
    last_use = {buffer: index for index, call in enumerate(calls) for buffer in call.buffers}
    last_use |= dict.fromkeys(recording.output_buffers, len(calls))
    fused = calls[:1]
    for index, call in enumerate(calls[1:], 1):
        linear, both = fused[-1], None
        if linear.op is _ours.linear.default and isinstance(product := linear.args[0], Temporary):
            # The product itself is never stored, so nothing may read it afterwards.
            is_dropped = last_use[product.buffer] == index or _is(call.args[0], product)
            both = _fuse(linear, call) if is_dropped else None
        fused[-1:] = both or [linear, call]
    return fused


def _fuse(linear: Call, call: Call) -> list[Call] | None:
    product, x = linear.args[:2]

    def fused(out: Any, fusion: Fusion, activation: int = 0, addend: Any = None) -> list[Call]:
        """Empty if the rows do not fit, or if a store could change what is yet to be read."""
        shape = (*product.shape[:-1], product.shape[-1] // (1 + (fusion is Fusion.GATE)))
        rows = [out] if addend is None else [out, addend]
        fits = all(
            isinstance(one, Temporary)
            and (one.shape, one.dtype, one.strides[-1:]) == (shape, product.dtype, (1,))
            for one in rows
        )
        if not fits or (isinstance(x, Temporary) and out.buffer == x.buffer):
            return []
        if addend and addend.buffer in (product.buffer, None if addend == out else out.buffer):
            return []
        weight = [*linear.args[2:], None][:4]  # torch leaves out a format of None
        return [_call(_ours.fused_linear.default, out, x, *weight, int(fusion), activation, addend)]

    if call.op is _ours.activate.default and _is(call.args[1], product):
        return fused(call.args[0], Fusion.ACTIVATE, call.args[2])
    if call.op is _ours.gated_activation.default and _is(call.args[1], product):
        whole_panels = product.shape[-1] % (2 * _PANEL_OUTPUTS) == 0
        return fused(call.args[0], Fusion.GATE, call.args[2]) if whole_panels else None
    if call.op is _ours.elementwise.default and call.args[4] == Arithmetic.ADD:
        out, *terms = call.args[:3]
        others = [term for term in terms if not _is(term, product)]
        if len(others) == 1 and others[0] is not None:
            return fused(out, Fusion.ADD, addend=others[0])
    if call.op is _ours.rms_norm.default and _is(call.args[1], product):
        out, _, weight, residual, *numbers = call.args
        if residual is not None and (adding := fused(residual, Fusion.ADD, addend=residual)):
            return [*adding, _call(call.op, out, residual, weight, None, *numbers)]
    return None


def _is(value: Any, view: Temporary) -> bool:
    return isinstance(value, Temporary) and value == view


def _call(op: Any, *args: Any) -> Call:
    return Call(
        op, args, {}, [], {one.buffer for one in leaves(args) if isinstance(one, Temporary)}
    )

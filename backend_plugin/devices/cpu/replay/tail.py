"""Splits a recording after its last op that mixes tokens, such as attention or a scan.

The ops after that, its *tail*, treat each token on its own. In a prompt they need to run only for
the tokens whose output is read, which saves most of the last layer.
"""

from dataclasses import replace
from typing import Any

import torch

from backend_plugin.devices.cpu.replay.recorder import (
    OUR_NAMESPACE,
    Call,
    MetadataTensor,
    PerToken,
    Recording,
    Temporary,
    leaves,
)

_ROW_BY_ROW = {
    "activate", "add_low_rank", "all_reduce", "choose_experts", "elementwise", "fused_linear",
    "gated_activation", "gated_rms_norm", "head_linear", "layer_norm", "linear", "mix_experts",
    "rms_norm",
}  # fmt: skip
_TOKENS = PerToken(0, 1)


def split_off_tail(recording: Recording) -> tuple[Recording, Recording] | None:
    """Of a generalised recording. The first part hands the tail its inputs as rows of bytes."""
    calls, output = recording.calls, recording.output
    if not (isinstance(output, Temporary) and output.shape[0] == _TOKENS):
        return None
    start = len(calls)
    while start and _is_row_by_row(calls[start - 1], recording):
        start -= 1
    if start == len(calls) or not _has_a_row_per_token(output, recording):
        return None
    before = {view.buffer for view in recording.inputs}.union(*(c.buffers for c in calls[:start]))
    after = recording.output_buffers.union(*(call.buffers for call in calls[start:]))
    handed = [_as_bytes(buffer, recording) for buffer in sorted(before & after)]
    return (
        replace(recording, calls=calls[:start], output=handed, output_buffers=before & after),
        replace(recording, calls=calls[start:], inputs=handed),
    )


def _is_row_by_row(call: Call, recording: Recording) -> bool:
    if call.op.namespace != OUR_NAMESPACE or call.op.overloadpacket.__name__ not in _ROW_BY_ROW:
        return False
    return isinstance(call.args[0], Temporary) and all(
        _has_a_row_per_token(one, recording)
        if isinstance(one, Temporary)
        else not isinstance(one, PerToken | MetadataTensor)
        for one in leaves(call.args)
    )


def _has_a_row_per_token(view: Temporary, recording: Recording) -> bool:
    """Whether the view's part of each token lies in that token's equal share of the buffer."""
    size = recording.buffer_bytes[view.buffer]
    fixed: list[Any] = [view.offset, *view.shape[1:], *view.strides]
    if not (view.shape and isinstance(rows := view.shape[0], PerToken)):
        return False
    if not isinstance(size, PerToken) or size.base or rows.base:
        return False
    if any(isinstance(number, PerToken) for number in fixed):
        return False
    offset, shape, strides = fixed[0], fixed[1 : len(view.shape)], fixed[len(view.shape) :]
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides[1:], strict=True))
    return rows.slope * strides[0] * view.dtype.itemsize == size.slope and last < strides[0]


def _as_bytes(buffer: int, recording: Recording) -> Temporary:
    size = recording.buffer_bytes[buffer]
    assert isinstance(size, PerToken)
    return Temporary(buffer, 0, (_TOKENS, size.slope), (size.slope, 1), torch.int8)

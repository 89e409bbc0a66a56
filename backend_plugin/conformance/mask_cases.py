"""Checks exactly which keys each query sees.

With random values, one wrong key among hundreds changes the output by less than rounding does.
So here the queries are zero, which gives all visible keys the same weight, and each value is a
one-hot code of its position. An output times the number of keys then counts each position, in any
dtype and without the reference device.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.conformance.batches import BATCHES, Batch, Shape, Turn, attend, turns
from backend_plugin.conformance.case import Case, Measurement
from backend_plugin.conformance.rig import Rig
from backend_plugin.core.device import Capabilities
from backend_plugin.core.masks import COMPRESSED_SIZE
from backend_plugin.core.plan import Phase

# The unit is keys. One key too many gives an error of at least 0.5, and rounding less than 0.15.
_LIMIT = 0.25
# Tokens after each turn that are in the cache already, as rejected drafts are.
_AHEAD = 2

_LONG_PREFILL = turns(Phase.PREFILL, (0, COMPRESSED_SIZE + 9))
_LONG_MIXED = (
    *turns(Phase.CHUNK, (COMPRESSED_SIZE - 20, COMPRESSED_SIZE + 20)),
    *turns(Phase.DECODE, (COMPRESSED_SIZE, COMPRESSED_SIZE + 1)),
)


def mask_cases(capabilities: Capabilities) -> Iterator[Case]:
    count = partial(_count_keys, Shape(group=2).fit(capabilities))
    past = f"past {COMPRESSED_SIZE} tokens"
    batches = {**BATCHES, f"prefill {past}": _LONG_PREFILL, f"mixed {past}": _LONG_MIXED}
    for name, batch in batches.items():
        yield Case("causal mask", name, partial(count, batch, 0))
    for window in (5, 128):
        for name in ("prefill", "decode", "mixed"):
            yield Case("window width", f"{window}, {name}", partial(count, BATCHES[name], window))
    yield Case("window width", f"1000, mixed {past}", partial(count, _LONG_MIXED, 1000))


def _count_keys(shape: Shape, batch: Batch, window: int, rig: Rig) -> Measurement:
    sequences = shape.sequences(batch, rig.dtype, spare=_AHEAD)
    columns = shape.kv_heads * shape.value_size
    marks = functional.one_hot(torch.arange(max(sequences.lengths)) % columns, columns)
    for fused in sequences.tensors:
        query, _, value = sequences.split(fused)
        query.zero_()
        value.copy_(marks[: len(fused)].view_as(value))
    cache = sequences.cache_on(rig)
    sequences.step(rig.ops, cache, {i: (0, length) for i, length in enumerate(sequences.lengths)})
    outputs = attend(rig.ops, sequences, cache, batch, sequences.options(window)).values()
    marks_before = marks.cumsum(0) - marks
    worst = (
        _miscount(turn, window, out.unflatten(1, (shape.kv_heads, -1)), marks_before)
        for turn, out in zip(batch, outputs, strict=True)
    )
    error, detail = max(worst)
    return Measurement(error, _LIMIT, detail)


def _miscount(turn: Turn, window: int, out: Tensor, marks_before: Tensor) -> tuple[float, str]:
    """`out` is [tokens, kv_heads, group, value_size]."""
    lasts = torch.arange(turn.start, turn.stop)
    firsts = (lasts + 1 - (window or turn.stop)).clamp(min=0)
    counted = out.float().transpose(1, 2).flatten(2) * (lasts + 1 - firsts)[:, None, None]
    surplus = counted - (marks_before[lasts + 1] - marks_before[firsts])[:, None]
    errors = surplus.abs().nan_to_num(math.inf, math.inf)
    token, head, column = map(int, torch.unravel_index(errors.argmax(), errors.shape))
    first, last, error = int(firsts[token]), int(lasts[token]), float(errors.max())

    fault = "does not weigh them evenly"
    if error < 1 + _LIMIT:
        # Several positions share a column. Blame the one nearest an edge, where masks go wrong.
        key = min(
            range(column, last + surplus.shape[2] + 1, surplus.shape[2]),
            key=lambda key: min(abs(key - first), abs(key - last)),
        )
        visible, excess = first <= key <= last, bool(surplus[token, head, column] > 0)
        if visible != excess:
            fault = f"misses key {key}" if visible else f"also sees key {key}"
    return error, f"the query at {last} should see keys {first} to {last}, but {fault}"

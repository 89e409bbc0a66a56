"""Makes one recording serve any number of tokens, from recordings at a few.

vLLM compiles a model once for all numbers of tokens, so its models call the same ops at each, on
tensors whose sizes, strides and offsets are linear in that number. Here that is checked, not
assumed. A model that branches on the number gives other ops at the two ends of the range, and one
that pads or squares it is off the line in between.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backend_plugin.devices.cpu.replay.recorder import (
    Call,
    Count,
    PerToken,
    Recording,
    Temporary,
    map_leaves,
)


class Outline:
    """A recording, split into the numbers that may depend on its tokens, and everything else."""

    def __init__(self, recording: Recording) -> None:
        self.recording, numbers = recording, list[int]()

        def take(number: int) -> int:
            numbers.append(number)
            return 0

        blank = _with_numbers(recording, take)
        self.numbers = np.array(numbers, np.int64)
        self._rest = [*map(_comparable, blank.calls)], blank.inputs, _identities(blank.output)

    def has_same_ops(self, other: "Outline") -> bool:
        return self._rest == other._rest


class Generalisation:
    """The lines through the numbers of two outlines with the same ops, given by their tokens."""

    def __init__(self, outlines: Mapping[int, Outline]) -> None:
        (tokens, self._first), (other_tokens, other) = outlines.items()
        self._slopes = (other.numbers - self._first.numbers) // (other_tokens - tokens)
        self._bases = self._first.numbers - self._slopes * tokens

    def predicts(self, tokens: int, outline: Outline) -> bool:
        return outline.has_same_ops(self._first) and np.array_equal(
            outline.numbers, self._bases + self._slopes * tokens
        )

    def recording(self) -> Recording:
        lines = zip(self._bases.tolist(), self._slopes.tolist(), strict=True)
        counts = (PerToken(base, slope) if slope else base for base, slope in lines)
        return _with_numbers(self._first.recording, lambda _: next(counts))


def _with_numbers(recording: Recording, change: Callable[[Any], Count]) -> Recording:
    """A copy with each size, stride, offset and integer argument changed, in a fixed order."""

    def changed_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Temporary):
            buffer, offset, shape, strides, dtype = leaf
            return Temporary(
                buffer, change(offset), (*map(change, shape),), (*map(change, strides),), dtype
            )
        return change(leaf) if type(leaf) is int else leaf

    def changed(value: Any) -> Any:
        return map_leaves(changed_leaf, value)

    def changed_call(call: Call) -> Call:
        kwargs = {name: changed(value) for name, value in call.kwargs.items()}
        return Call(call.op, changed(call.args), kwargs, changed(call.results), call.buffers)

    return replace(
        recording,
        calls=[*map(changed_call, recording.calls)],
        buffer_bytes=changed(recording.buffer_bytes),
        inputs=changed(recording.inputs),
        output=changed(recording.output),
    )


def _comparable(call: Call) -> tuple[Any, ...]:
    source = call.args[0] if call.op is torch.ops.aten.clone.default else None
    if isinstance(source, Tensor):  # probably a literal, which each pass makes anew
        return call.op, source.dtype, source.tolist(), call.results
    kwargs = {name: _identities(value) for name, value in call.kwargs.items()}
    return call.op, _identities(call.args), kwargs, call.results


def _identities(value: Any) -> Any:
    """Replaces each real tensor with what tells it from others."""

    def identity(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype
        return leaf

    return map_leaves(identity, value)

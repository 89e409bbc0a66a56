"""Turns a recording into a program that can run."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backend_plugin.devices.cpu.extension import Extension
from backend_plugin.devices.cpu.replay.encoding import EncodedCalls
from backend_plugin.devices.cpu.replay.recorder import (
    OUR_NAMESPACE,
    Call,
    MetadataTensor,
    PerToken,
    Recording,
    Temporary,
    leaves,
    map_leaves,
)
from backend_plugin.devices.cpu.replay.tail import split_off_tail
from backend_plugin.devices.cpu.replay.workspace import Workspace, count_at, lay_out

# A pass of up to this many tokens keeps its memory and its views of it. A longer one makes them
# anew, which is a small share of its time, so that sampling and images can use that memory too.
SHORT_PASS_TOKENS = 64


class _Views(NamedTuple):
    """What Python touches of a pass, for one number of tokens."""

    memory: Tensor
    inputs: list[Tensor]
    steps: list[Callable[[], Any]]
    output: Any


class Program:
    """Each unbroken run of our ops is one call to C++. torch's ops are called from Python."""

    def __init__(
        self,
        recording: Recording,
        metadata: Sequence[Tensor],
        extension: Extension,
        workspace: Workspace,
    ) -> None:
        self.recording, self.layout, self._workspace = recording, lay_out(recording), workspace
        runs = [[*run] for _, run in itertools.groupby(recording.calls, _is_ours)]
        ours = [run for run in runs if _is_ours(run[0])]
        self._encoded = EncodedCalls(ours, self.layout, metadata, extension)
        functions = iter(self._encoded.functions)
        self._steps = [
            step for run in runs for step in ([next(functions)] if _is_ours(run[0]) else run)
        ]
        self._short_passes: dict[int, _Views] = {}
        self._extension = extension
        self._parts: list[Program] | None = None  # split at first need; empty if it has no tail

    @property
    def torch_calls(self) -> list[Call]:
        return [step for step in self._steps if isinstance(step, Call)]

    def run(self, tokens: int, inputs: Sequence[Tensor], metadata: Sequence[Tensor]) -> Any:
        return map_leaves(Tensor.clone, self._run_in_place(tokens, inputs, metadata))

    def run_for_rows(
        self, tokens: int, inputs: Sequence[Tensor], metadata: Sequence[Tensor], rows: Sequence[int]
    ) -> Any:
        """The output's other rows may hold anything."""
        if self._parts is None and (parts := split_off_tail(self.recording)):
            self._parts = [
                Program(one, metadata, self._extension, self._workspace) for one in parts
            ]
        if not self._parts:
            self._parts = []
            return self.run(tokens, inputs, metadata)
        body, tail = self._parts
        picked = [whole[rows] for whole in body._run_in_place(tokens, inputs, metadata)]
        shape, dtype = self.recording.output.shape, self.recording.output.dtype
        output = torch.empty(tokens, *shape[1:], dtype=dtype)
        if rows:
            output[rows] = tail._run_in_place(len(rows), picked, metadata)
        return output

    def _run_in_place(
        self, tokens: int, inputs: Sequence[Tensor], metadata: Sequence[Tensor]
    ) -> Any:
        """The output lies in memory that the next pass may use."""
        views = self._short_passes.get(tokens) or self._make_views(tokens)
        for own, given in zip(views.inputs, inputs, strict=True):
            own.copy_(given)
        self._encoded.bind(tokens, views.memory, metadata)
        steps = views.steps
        if torch._C._autograd._profiler_enabled():  # it sees only ops that pass through torch
            real = partial(map_leaves, partial(self._real_value, views.memory, tokens, metadata))
            steps = [_torch_call(call, real) for call in self.recording.calls]
        for step in steps:
            step()
        return views.output

    def _make_views(self, tokens: int) -> _Views:
        size, is_short = count_at(self.layout.size, tokens), tokens <= SHORT_PASS_TOKENS
        memory = self._workspace.at_least(size) if is_short else torch.empty(size, dtype=torch.int8)
        real = partial(map_leaves, partial(self._real_value, memory, tokens, ()))
        steps = [
            _torch_call(step, real) if isinstance(step, Call) else step for step in self._steps
        ]
        views = _Views(memory, real(self.recording.inputs), steps, real(self.recording.output))
        if is_short:
            self._short_passes[tokens] = views
        return views

    def _real_value(
        self, memory: Tensor, tokens: int, metadata: Sequence[Tensor], value: Any
    ) -> Any:
        if isinstance(value, MetadataTensor):
            return metadata[value.number]
        if isinstance(value, PerToken):
            return count_at(value, tokens)
        if not isinstance(value, Temporary):
            return value
        start = count_at(self.layout.offsets[value.buffer], tokens) // value.dtype.itemsize
        return memory.view(value.dtype).as_strided(
            [count_at(size, tokens) for size in value.shape],
            [count_at(stride, tokens) for stride in value.strides],
            start + count_at(value.offset, tokens),
        )


def _is_ours(call: Call) -> bool:
    return call.op.namespace == OUR_NAMESPACE


def _torch_call(call: Call, real: Callable[[Any], Any]) -> Callable[[], Any]:
    kwargs = {name: real(value) for name, value in call.kwargs.items()}
    compute = partial(call.op, *real(call.args), **kwargs)
    if not any(call.results):
        return compute
    targets = real(call.results)

    def compute_and_copy() -> None:
        for target, result in zip(targets, leaves(compute()), strict=True):
            if target is not None:
                target.copy_(result)

    return compute_and_copy

"""Decides whether a forward pass is recorded, replayed or simply run."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from backend_plugin.core.log import logger
from backend_plugin.devices.cpu.extension import Extension
from backend_plugin.devices.cpu.replay.bindings import (
    input_tensors,
    metadata_tensors,
    recording_key,
    resized,
    watching_unbound_fields,
)
from backend_plugin.devices.cpu.replay.fusion import fused_calls
from backend_plugin.devices.cpu.replay.generalise import Generalisation, Outline
from backend_plugin.devices.cpu.replay.native_ops import with_native_op
from backend_plugin.devices.cpu.replay.program import SHORT_PASS_TOKENS, Program
from backend_plugin.devices.cpu.replay.recorder import Recording, leaves, record
from backend_plugin.devices.cpu.replay.workspace import Workspace

# Recording a pass takes as long as its Python does in several passes, so rare inputs are not
# recorded. Waiting also lets the model build whatever it builds on first use.
PASSES_BEFORE_RECORDING = 3
# Room for a few values of a flag, even if each number of tokens needs a program of its own. An
# input that takes ever new values would otherwise fill the memory with recordings.
MAX_KEYS = 8 * SHORT_PASS_TOKENS
# A pass of one token has a program of its own, because torch skips copies for a size of 1.
_FEWEST_TOKENS = 2
# Leaving fewer rows out of the last layer would not pay for a second call to C++.
_FEWEST_SKIPPED_ROWS = 16


@dataclass(frozen=True)
class _Pass:
    forward: Callable[[Mapping[str, Any]], Any]
    inputs: Mapping[str, Any]
    plans: Sequence[Any]
    tokens: int

    def record(self, tensors: Sequence[Tensor], *, dry: bool = False) -> tuple[Any, Recording]:
        def forward_copies(copies: Sequence[Tensor]) -> Any:
            named = zip(input_tensors(self.inputs), copies, strict=True)
            return self.forward({**self.inputs, **dict(named)})

        with watching_unbound_fields(self.plans) as unbound:
            output, recording = record(
                forward_copies, tensors, metadata_tensors(self.plans), dry=dry
            )
        if unbound:
            recording.obstacle = (
                f"it reads `{unbound[0]}` of the attention metadata, which is no tensor"
            )
        recording.calls = leaves([*map(with_native_op, recording.calls)])
        recording.calls = fused_calls(recording)
        return output, recording

    def outline_at(self, tokens: int) -> Outline | None:
        """What the model would call for that many tokens, or None if that cannot be replayed."""
        given = input_tensors(self.inputs).values()
        zeros = [one.new_zeros(resized(one.shape, self.tokens, tokens)) for one in given]
        try:
            _, recording = self.record(zeros, dry=True)
        except Exception:
            logger.debug("A dry pass of %d tokens failed.", tokens, exc_info=True)
            return None
        return None if recording.obstacle else Outline(recording)


@dataclass
class _Range:
    """The numbers of tokens that a generalised program is known to serve."""

    generalisation: Generalisation
    most_tokens: int = 0
    may_grow: bool = True

    def grow_to(self, wanted: _Pass) -> bool:
        """It ends just past a power of two, where a model that pads its tokens would show it."""
        if self.may_grow and wanted.tokens > self.most_tokens:
            end = 1 + max(SHORT_PASS_TOKENS, 1 << (wanted.tokens - 1).bit_length())
            outline = wanted.outline_at(end)
            self.may_grow = outline is not None and self.generalisation.predicts(end, outline)
            self.most_tokens = end if self.may_grow else self.most_tokens
        return wanted.tokens <= self.most_tokens


class CpuReplayer:
    """A `Replayer`. It keeps one program for each `recording_key`."""

    def __init__(self, extension: Extension) -> None:
        self._extension, self._workspace = extension, Workspace()
        self._passes = Counter[Hashable]()
        self.programs: dict[Hashable, Program] = {}
        # By the key for any number of tokens. None if each number needs a program of its own.
        self._ranges: dict[Hashable, _Range | None] = {}
        self.obstacle: str | None = None  # why this model is never replayed

    def run(
        self,
        forward: Callable[[Mapping[str, Any]], Any],
        inputs: Mapping[str, Any],
        plans: Sequence[Any],
    ) -> Any:
        return self.run_for_rows(forward, inputs, plans, None)

    def run_for_rows(
        self,
        forward: Callable[[Mapping[str, Any]], Any],
        inputs: Mapping[str, Any],
        plans: Sequence[Any],
        rows: Sequence[int] | None,
    ) -> Any:
        given = inputs["inputs_embeds"] if inputs["input_ids"] is None else inputs["input_ids"]
        current = _Pass(forward, inputs, plans, len(given))
        key = None if self.obstacle else self._key_of(current)
        if program := self.programs.get(key):
            arguments = current.tokens, [*input_tensors(inputs).values()], metadata_tensors(plans)
            if rows is not None and current.tokens - len(rows) >= _FEWEST_SKIPPED_ROWS:
                return program.run_for_rows(*arguments, rows)
            return program.run(*arguments)
        if key is None or not self._is_worth_recording(key):
            return forward(inputs)
        return self._record(key, current)

    def _key_of(self, current: _Pass) -> Hashable | None:
        if current.tokens >= _FEWEST_TOKENS:
            key = recording_key(current.inputs, current.tokens)
            if key not in self._ranges:
                return key
            if (known := self._ranges[key]) and known.grow_to(current):
                return key
        return recording_key(current.inputs) if current.tokens <= SHORT_PASS_TOKENS else None

    def _is_worth_recording(self, key: Hashable) -> bool:
        if key in self._passes or len(self._passes) < MAX_KEYS:
            self._passes[key] += 1
        return self._passes[key] > PASSES_BEFORE_RECORDING

    def _record(self, key: Hashable, current: _Pass) -> Any:
        output, recording = current.record([*input_tensors(current.inputs).values()])
        if recording.obstacle:
            self.obstacle = recording.obstacle
            logger.info("This model's steps are not replayed, because %s.", self.obstacle)
            return output
        if key != recording_key(current.inputs):
            known = self._ranges[key] = _generalise(current, Outline(recording))
            if known:
                recording = known.generalisation.recording()
            elif (key := self._key_of(current)) is None:
                return output
        metadata = metadata_tensors(current.plans)
        self.programs[key] = Program(recording, metadata, self._extension, self._workspace)
        return output


def _generalise(current: _Pass, outline: Outline) -> _Range | None:
    """Draws the lines through this pass and a small one, and tries them on a larger one."""
    tokens = _FEWEST_TOKENS + 2 * (current.tokens == _FEWEST_TOKENS)
    small = current.outline_at(tokens)
    if small is None or not small.has_same_ops(outline):
        return None
    known = _Range(Generalisation({current.tokens: outline, tokens: small}))
    return (
        known if known.generalisation.predicts(tokens, small) and known.grow_to(current) else None
    )

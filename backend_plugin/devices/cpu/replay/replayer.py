"""Decides whether a forward pass is recorded, replayed or simply run."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from backend_plugin.core.log import logger
from backend_plugin.devices.cpu.extension import Extension
from backend_plugin.devices.cpu.replay.bindings import (
    input_tensors,
    metadata_tensors,
    recording_key,
    watching_unbound_fields,
)
from backend_plugin.devices.cpu.replay.program import BufferPool, Program
from backend_plugin.devices.cpu.replay.recorder import record

# With more tokens than this, Python is too small a share of a pass to be worth removing.
MAX_TOKENS = 64
# Recording a pass takes as long as its Python does in several passes, so rare shapes are not
# recorded. Waiting also lets the model build whatever it builds on first use.
PASSES_BEFORE_RECORDING = 3
# Room for a few values of a flag at each number of tokens. An input that takes ever new values
# would otherwise fill the memory with recordings.
MAX_KEYS = 8 * MAX_TOKENS


class CpuReplayer:
    """A `Replayer`. It keeps one program for each `recording_key`."""

    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self._passes = Counter[Hashable]()
        self.programs: dict[Hashable, Program] = {}
        self._pool: BufferPool = {}
        self.obstacle: str | None = None  # why this model is never replayed

    def run(
        self,
        forward: Callable[[Mapping[str, Any]], Any],
        inputs: Mapping[str, Any],
        plans: Sequence[Any],
    ) -> Any:
        tokens = inputs["inputs_embeds"] if inputs["input_ids"] is None else inputs["input_ids"]
        if self.obstacle or len(tokens) > MAX_TOKENS:
            return forward(inputs)
        key = recording_key(inputs)
        if program := self.programs.get(key):
            return program.run([*input_tensors(inputs).values()], metadata_tensors(plans))
        if key is None or not self._is_worth_recording(key):
            return forward(inputs)
        return self._record(key, forward, inputs, plans)

    def _is_worth_recording(self, key: Hashable) -> bool:
        if key in self._passes or len(self._passes) < MAX_KEYS:
            self._passes[key] += 1
        return self._passes[key] > PASSES_BEFORE_RECORDING

    def _record(
        self,
        key: Hashable,
        forward: Callable[[Mapping[str, Any]], Any],
        inputs: Mapping[str, Any],
        metadata: Sequence[Any],
    ) -> Any:
        tensors, bound = input_tensors(inputs), metadata_tensors(metadata)

        def forward_copies(copies: Sequence[Tensor]) -> Any:
            return forward({**inputs, **dict(zip(tensors, copies, strict=True))})

        with watching_unbound_fields(metadata) as unbound:
            output, recording = record(forward_copies, [*tensors.values()], bound)
        self.obstacle = recording.obstacle
        if unbound:
            self.obstacle = f"it reads `{unbound[0]}` of the attention metadata, which is no tensor"
        if self.obstacle:
            logger.info("This model's steps are not replayed, because %s.", self.obstacle)
        else:
            self.programs[key] = Program(recording, bound, self._extension, self._pool)
        return output

"""Decides when a model's pass is recorded, replayed or simply run."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from backend_plugin.core.log import logger
from backend_plugin.devices.cpu.extension import Extension
from backend_plugin.devices.cpu.replay.program import BufferPool, Program
from backend_plugin.devices.cpu.replay.recorder import record

# Beyond this, Python is a small share of a pass.
MAX_TOKENS = 64
# A recording costs as much as Python does in several passes, so rare shapes are not worth one.
# By then the model has also made whatever it makes on first use.
PASSES_BEFORE_RECORDING = 3


class CpuReplayer:
    """A `Replayer`. It keeps a program for each shape of the inputs."""

    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self._passes = Counter[Hashable]()
        self.programs: dict[Hashable, Program] = {}
        self._pool: BufferPool = {}
        self.obstacle: str | None = None

    def run(
        self,
        forward: Callable[[Mapping[str, Any]], Any],
        inputs: Mapping[str, Any],
        plans: Sequence[Any],
    ) -> Any:
        if self.obstacle or len(inputs["input_ids"]) > MAX_TOKENS:
            return forward(inputs)
        key = tuple(
            (name, value.shape, value.dtype) if isinstance(value, Tensor) else (name, value)
            for name, value in inputs.items()
        )
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        plan = [part for each in plans for part in vars(each).values() if isinstance(part, Tensor)]
        if program := self.programs.get(key):
            return program.run([*tensors.values()], plan)
        self._passes[key] += 1
        if self._passes[key] <= PASSES_BEFORE_RECORDING:
            return forward(inputs)

        def forward_copies(copies: Sequence[Tensor]) -> Any:
            return forward({**inputs, **dict(zip(tensors, copies, strict=True))})

        output, recording = record(forward_copies, [*tensors.values()], plan)
        if recording.obstacle:
            self.obstacle = recording.obstacle
            logger.info("This model's steps are not replayed, because %s.", self.obstacle)
        else:
            self.programs[key] = Program(recording, plan, self._extension, self._pool)
        return output

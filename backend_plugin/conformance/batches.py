"""The steps and head shapes that attention is tried on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from backend_plugin.conformance.rig import Cache, round_up
from backend_plugin.conformance.sequences import Latents, Sequences
from backend_plugin.core.device import Capabilities
from backend_plugin.core.ops import AttentionOptions, Ops
from backend_plugin.core.plan import Phase


@dataclass(frozen=True)
class Turn:
    """One request's tokens in a step."""

    phase: Phase
    start: int
    stop: int


Batch = tuple[Turn, ...]


def turns(phase: Phase, *spans: tuple[int, int]) -> Batch:
    return tuple(Turn(phase, *span) for span in spans)


# A device may have a kernel for each kind of step. Spans start and end on both sides of position
# 128, where a block ends at every usual block size.
BATCHES = {
    "prefill": turns(Phase.PREFILL, (0, 37), (0, 1), (0, 150)),
    "chunk": turns(Phase.CHUNK, (128, 168), (70, 71), (5, 145)),
    "decode": turns(Phase.DECODE, (1, 2), (127, 128), (128, 129), (270, 271)),
    "verify": turns(Phase.VERIFY, (126, 130), (40, 42)),
    "mixed": (
        *turns(Phase.PREFILL, (0, 19)),
        *turns(Phase.DECODE, (200, 201)),
        *turns(Phase.CHUNK, (100, 140)),
        *turns(Phase.VERIFY, (14, 17)),
    ),
}


@dataclass(frozen=True)
class Shape:
    """The defaults are what vendors' attention kernels take without falling back."""

    kv_heads: int = 2
    group: int = 4
    head_size: int = 128
    value_size: int = 128
    block_size: int = 128
    latent: bool = False

    def fit(self, capabilities: Capabilities) -> "Shape":
        """This shape, rounded up to the sizes that the device supports."""
        return replace(
            self,
            head_size=round_up(self.head_size, capabilities.head_size_multiple),
            value_size=round_up(self.value_size, capabilities.head_size_multiple),
            block_size=round_up(self.block_size, capabilities.block_size_multiple),
        )

    def sequences(self, batch: Batch, dtype: torch.dtype, spare: int = 0) -> Sequences:
        """A random sequence for each request, with `spare` more tokens than its turn needs."""
        sizes = (self.kv_heads, self.group, self.head_size, self.value_size, self.block_size)
        kind = Latents if self.latent else Sequences
        return kind([turn.stop + spare for turn in batch], dtype, *sizes)

    def __str__(self) -> str:
        value = "" if self.value_size == self.head_size else f"/{self.value_size}"
        heads = f"{self.kv_heads * self.group}:{self.kv_heads}"
        return f"{heads} heads of {self.head_size}{value}, block {self.block_size}"


def write_prefixes(ops: Ops, sequences: Sequences, cache: Cache, batch: Batch) -> None:
    if spans := {index: (0, turn.start) for index, turn in enumerate(batch) if turn.start}:
        sequences.step(ops, cache, spans)


def attend(
    ops: Ops, sequences: Sequences, cache: Cache, batch: Batch, options: AttentionOptions
) -> dict[str, Tensor]:
    """Each request's output, in the batch's order."""
    spans = {index: (turn.start, turn.stop) for index, turn in enumerate(batch)}
    phases = {index: turn.phase for index, turn in enumerate(batch)}
    outputs = sequences.step(ops, cache, spans, options, phases)
    return {f"request {index}'s output": out for index, out in outputs.items()}

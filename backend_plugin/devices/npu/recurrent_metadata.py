"""Cuts a step into rounds of a recurrence, and indexes the convolution's inputs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.plan import NO_SLOT, StatePlan, StepPlan
from backend_plugin.devices.npu.base import upload
from backend_plugin.runner.padding import SPARE_BLOCK, pad

SHORTEST_CHUNK = 9  # a shorter run of tokens is computed one token at a time


@dataclass(frozen=True)
class Round:
    """Advances some requests by one piece each: a single token or, if `chunked`, a run of many.

    It yields the state after each piece.
    """

    chunked: bool
    counts: list[int]  # the tokens of each piece
    lengths: Tensor  # the same, as int32
    requests: Tensor
    tokens: Tensor
    kept: Tensor  # the pieces whose states are written to the cache
    slots: Tensor  # and where


@dataclass
class RecurrentMetadata:
    """A group's attention metadata. Each tensor is sent to the device, without a wait, on use."""

    step: StepPlan
    group: StatePlan
    device: torch.device
    graph_slots: Tensor | None = None  # while a graph is captured: its own `padded_slots`
    _windows: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def fits_graphs(self) -> bool:
        """Whether each request reads a state, runs one token and writes a state."""
        reads, writes = self.group.read_slots, self.group.write_slots
        return len(reads) == len(writes) and NO_SLOT not in reads and NO_SLOT not in writes

    def padded_slots(self, size: int) -> NDArray[np.int64]:
        """[2, size]: the slots that such a step reads, and those that it writes."""
        both = self.group.read_slots, self.group.write_slots
        return np.stack([pad(slots, size, SPARE_BLOCK) for slots in both]).astype(np.int64)

    @property
    def decode_slots(self) -> Tensor:
        return self._unpadded_slots if self.graph_slots is None else self.graph_slots

    def read(self, state: Tensor) -> Tensor:
        """A copy of the state that each request starts from."""
        slots, fresh = self._reads
        states = state.index_select(0, slots)
        return states if fresh is None else states.index_fill_(0, fresh, 0)

    @cached_property
    def writes(self) -> tuple[Tensor, Tensor]:
        """The tokens whose states are kept, and their slots."""
        tokens = np.flatnonzero(self.group.write_slots != NO_SLOT)
        return upload(tokens, self.device), upload(self.group.write_slots[tokens], self.device)

    def windows(self, width: int) -> Tensor:
        """[width, tokens]: each token's inputs, oldest first.

        They are rows of one table: each request's `width` - 1 earlier inputs, then the step's own.
        """
        if width not in self._windows:
            starts, history = self.step.query_starts, width - 1
            owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
            inputs = np.arange(starts[-1]) + np.arange(-history, 1)[:, None]
            earlier = (owners + 1) * history + inputs - starts[owners]
            own = (len(starts) - 1) * history + inputs
            rows = np.where(inputs < starts[owners], earlier, own)
            self._windows[width] = upload(rows, self.device)
        return self._windows[width]

    @cached_property
    def rounds(self) -> list[Round]:
        rounds = defaultdict(list)
        for request, span in enumerate(pairwise(self.step.query_starts.tolist())):
            for turn, (start, stop) in enumerate(_pieces(*span, self.group.write_slots)):
                rounds[turn, stop - start > 1].append((request, start, stop))
        return [self._round(chunked, pieces) for (_, chunked), pieces in sorted(rounds.items())]

    @cached_property
    def _unpadded_slots(self) -> Tensor:
        return upload(self.padded_slots(len(self.group.read_slots)), self.device)

    @cached_property
    def _reads(self) -> tuple[Tensor, Tensor | None]:
        slots = self.group.read_slots
        fresh = np.flatnonzero(slots == NO_SLOT)
        return upload(slots.clip(0), self.device), upload(fresh, self.device) if len(
            fresh
        ) else None

    def _round(self, chunked: bool, pieces: list[tuple[int, int, int]]) -> Round:
        requests, starts, stops = np.array(pieces).T
        lengths = stops - starts
        tokens = np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)
        slots = self.group.write_slots[stops - 1]
        kept = np.flatnonzero(slots != NO_SLOT)
        return Round(
            chunked,
            lengths.tolist(),
            upload(lengths, self.device, np.int32),
            *(upload(array, self.device) for array in (requests, tokens, kept, slots[kept])),
        )


def _pieces(start: int, stop: int, write_slots: NDArray[np.int32]) -> Iterator[tuple[int, int]]:
    """A run ends at the first state that is kept, because a chunked scan yields only its last."""
    kept = (np.flatnonzero(write_slots[start:stop] != NO_SLOT) + start + 1).tolist()
    while start < stop:
        end = next((after for after in kept if after > start), stop)
        end = end if end - start >= SHORTEST_CHUNK else start + 1
        yield start, end
        start = end

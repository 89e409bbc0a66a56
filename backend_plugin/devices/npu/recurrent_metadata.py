"""Cuts a step into calls of the two gated delta rule ops, and indexes the convolution's inputs."""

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
from backend_plugin.devices.reference.recurrent import RecurrentBatch

MOST_RECURRENT_TOKENS = 8  # of one request, in one call


@dataclass(frozen=True)
class DeltaCall:
    """One call of an op, which advances some requests by one run of tokens, or piece, each.

    The chunked op yields a state for each piece, and the recurrent op one for each token. `firsts`,
    `lasts` and `kept` are rows among those states.
    """

    chunked: bool
    requests: Tensor
    tokens: Tensor
    lengths: Tensor  # int32
    rows: Tensor  # int32: the index of every state, in order
    firsts: Tensor  # the row of each piece's first state
    lasts: Tensor  # and of its last
    kept: Tensor  # the rows that are written to the cache
    slots: Tensor  # and where


@dataclass
class RecurrentMetadata:
    """A group's attention metadata. Each tensor is copied to the device on its first use."""

    step: StepPlan
    group: StatePlan
    device: torch.device
    plain: RecurrentBatch | None = None  # for the plain-torch path
    _calls: dict[bool, list[DeltaCall]] = field(default_factory=dict)
    _windows: dict[int, Tensor] = field(default_factory=dict)

    def read(self, state: Tensor) -> Tensor:
        """A copy of the state that each request starts from."""
        slots, fresh = self._reads
        return state[slots].masked_fill_(fresh.view(-1, *[1] * (state.dim() - 1)), 0)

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

    def delta_calls(self, may_chunk: bool) -> list[DeltaCall]:
        """The step's calls, in order. Most steps take one call, or one of each of the two ops."""
        if may_chunk not in self._calls:
            rounds = defaultdict(list)
            for request, span in enumerate(pairwise(self.step.query_starts.tolist())):
                pieces = _pieces(*span, self.group.write_slots, may_chunk)
                for turn, (start, stop) in enumerate(pieces):
                    rounds[turn, stop - start > MOST_RECURRENT_TOKENS].append(
                        (request, start, stop)
                    )
            self._calls[may_chunk] = [
                self._call(chunked, pieces) for (_, chunked), pieces in sorted(rounds.items())
            ]
        return self._calls[may_chunk]

    @cached_property
    def _reads(self) -> tuple[Tensor, Tensor]:
        slots = self.group.read_slots
        return upload(slots.clip(0), self.device), torch.from_numpy(slots == NO_SLOT).to(
            self.device
        )

    def _call(self, chunked: bool, pieces: list[tuple[int, int, int]]) -> DeltaCall:
        requests, starts, stops = np.array(pieces).T
        lengths = stops - starts
        ends = np.cumsum(lengths)
        tokens = np.arange(ends[-1]) + np.repeat(stops - ends, lengths)
        if chunked:
            slots = self.group.write_slots[stops - 1]
            firsts = lasts = np.arange(len(pieces))
        else:
            slots, firsts, lasts = self.group.write_slots[tokens], ends - lengths, ends - 1
        kept = np.flatnonzero(slots != NO_SLOT)
        return DeltaCall(
            chunked,
            *(upload(array, self.device) for array in (requests, tokens)),
            *(upload(array, self.device, np.int32) for array in (lengths, np.arange(len(slots)))),
            *(upload(array, self.device) for array in (firsts, lasts, kept, slots[kept])),
        )


def _pieces(
    start: int, stop: int, write_slots: NDArray[np.int32], may_chunk: bool
) -> Iterator[tuple[int, int]]:
    """A long piece ends at the first state that is kept: the chunked op yields only its last."""
    kept = (np.flatnonzero(write_slots[start:stop] != NO_SLOT) + start + 1).tolist()
    while start < stop:
        end = min(start + MOST_RECURRENT_TOKENS, stop)
        if may_chunk:
            end = max(end, next((after for after in kept if after > start), stop))
        yield start, end
        start = end

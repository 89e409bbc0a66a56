"""Divides a step into passes, and pads each to a bucket.

A tensor of the step's unpadded size stays in CPU memory, since on the device even slicing it would
be a new shape to compile.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.log import logger
from backend_plugin.core.plan import NO_SLOT, GroupPlan, Phase, StatePlan, StepPlan
from backend_plugin.core.transfers import TransferOps
from backend_plugin.runner.buckets import Buckets, Shape, fit

SPARE_BLOCK = 0  # vLLM's null block, which no request owns. All padding is written there.
_SECONDS_BETWEEN_REPORTS = 60


@dataclass(frozen=True)
class PaddedStep(StepPlan):
    """One pass of a step.

    Arrays with a row for each token are padded to `shape.tokens`. Those with a row for each
    request hold the real requests only.
    """

    shape: Shape
    requests: slice  # its share of the whole step's requests
    rows: slice  # and of its tokens
    last: bool  # no pass of the step follows


def pad(array: NDArray[Any], size: int, value: int = 0) -> NDArray[Any]:
    padded = np.full((size, *array.shape[1:]), value, array.dtype)
    padded[: len(array)] = array
    return padded


def pad_step(step: StepPlan, requests: slice, shape: Shape, last: bool = True) -> PaddedStep:
    starts, size = step.query_starts[requests.start : requests.stop + 1], shape.tokens
    rows = slice(int(starts[0]), int(starts[-1]))
    groups: dict[int, GroupPlan | StatePlan] = {}
    for index, group in step.groups.items():
        if isinstance(group, StatePlan):
            writes = pad(group.write_slots[rows], size, NO_SLOT)
            groups[index] = StatePlan(group.read_slots[requests], writes)
        else:
            slots = pad(group.slots[rows], size, SPARE_BLOCK * group.block_size)
            lengths = None if group.seq_lens is None else group.seq_lens[requests]
            groups[index] = GroupPlan(group.block_size, group.block_table[requests], slots, lengths)
    return PaddedStep(
        phases=step.phases[requests],
        token_ids=pad(step.token_ids[rows], size),
        positions=pad(step.positions[rows], size),
        query_starts=starts - starts[0],
        seq_lens=step.seq_lens[requests],
        groups=groups,
        shape=shape,
        requests=requests,
        rows=rows,
        last=last,
    )


def divide_step(step: StepPlan, buckets: Buckets) -> list[PaddedStep]:
    """Neighbouring requests with few new tokens share a pass, and each other has its own.

    The order stays, since a request may read a prefix that an earlier one writes in this step.
    """
    counts, lengths = np.diff(step.query_starts).tolist(), _longest_lengths(step)
    is_long = [
        count > buckets.width or (buckets.prompts_alone and phase is Phase.PREFILL)
        for count, phase in zip(counts, step.phases, strict=True)
    ]
    passes, first = [], 0
    while first < len(counts):
        end = first + 1
        if is_long[first]:
            shape = buckets.long(counts[first], lengths[first])
        else:
            blocks = buckets.blocks_for(lengths[first])
            while end < len(counts) and not is_long[end]:
                if (more := blocks + buckets.blocks_for(lengths[end])) > buckets.most_blocks:
                    break
                blocks, end = more, end + 1
            shape = buckets.short(sum(counts[first:end]), blocks)
        passes.append(pad_step(step, slice(first, end), shape, last=end == len(counts)))
        first = end
    return passes


def _longest_lengths(step: StepPlan) -> list[int]:
    """Each request's greatest length in any group, since one bucket must hold every group."""
    groups = (group for group in step.groups.values() if isinstance(group, GroupPlan))
    own = [group.seq_lens for group in groups if group.seq_lens is not None]
    return np.max([step.seq_lens, *own], axis=0).tolist()


def to_device(x: Tensor, rows: int, device: torch.device) -> Tensor:
    padded = x.new_zeros(rows, *x.shape[1:])
    padded[: len(x)] = x
    return padded.to(device)


def to_cpu(x: Tensor) -> Tensor:
    return x.to("cpu", copy=True)


def join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def map_rows(
    compute: Callable[[Tensor], Tensor], x: Tensor, sizes: Sequence[int], device: torch.device
) -> Tensor:
    """Apply a row-wise function on the device, padded to one of `sizes`. `x` is in CPU memory."""
    parts = [
        to_cpu(compute(to_device(part, fit(len(part), sizes), device)))[: len(part)]
        for part in x.split(sizes[-1])
    ]
    return join(parts)


class Passes:
    """Runs one network's steps, and reports what padding them costs."""

    def __init__(self, network: str, buckets: Buckets) -> None:
        self.network, self.buckets = network, buckets
        self._real = self._padded = 0
        self._reported = time.monotonic()

    def run(
        self, step: StepPlan, compute: Callable[[PaddedStep], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """Run each pass, and join the results in CPU memory, without their padding.

        `compute` returns two tensors on the device, each with a row for every token of its pass.
        """
        # All passes are queued before the CPU waits for the first.
        passes, outputs = zip(*self.queue(step, compute), strict=True)
        firsts, seconds = zip(*outputs, strict=True)
        first = _gather(passes, firsts)
        return first, first if seconds[0] is firsts[0] else _gather(passes, seconds)

    def queue(
        self, step: StepPlan, compute: Callable[[PaddedStep], tuple[Tensor, Tensor]]
    ) -> list[tuple[PaddedStep, tuple[Tensor, Tensor]]]:
        """Run each pass, and leave its results on the device."""
        passes = divide_step(step, self.buckets)
        self._count(len(step.token_ids), sum(one.shape.tokens for one in passes))
        return [(one, compute(one)) for one in passes]

    def _count(self, real: int, padded: int) -> None:
        self._real += real
        self._padded += padded
        if (now := time.monotonic()) - self._reported >= _SECONDS_BETWEEN_REPORTS:
            share = 100 * (1 - self._real / self._padded)
            logger.info("Padding was %.1f%% of the %s's recent tokens.", share, self.network)
            self._real, self._padded, self._reported = 0, 0, now


class LastStates:
    """The hidden state of each request's last token, gathered on the device from the passes."""

    states: Tensor  # all other tokens' states are written to its last row

    def __init__(self, most_requests: int, transfers: TransferOps) -> None:
        self._spare_row, self._transfers = most_requests, transfers

    def add(self, one: PaddedStep, hidden: Tensor) -> None:
        if not hasattr(self, "states"):
            self.states = hidden.new_zeros(self._spare_row + 1, hidden.shape[1])
        rows = np.full(len(hidden), self._spare_row)
        rows[one.query_starts[1:] - 1] = range(one.requests.start, one.requests.stop)
        self.states.index_copy_(0, self._transfers.upload(rows), hidden)


def _gather(passes: Sequence[PaddedStep], outputs: Sequence[Tensor]) -> Tensor:
    pairs = zip(passes, outputs, strict=True)
    return join([to_cpu(out)[: one.query_starts[-1]] for one, out in pairs])

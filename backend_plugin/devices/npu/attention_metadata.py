"""A step's lengths, block tables and masks, in the forms that Ascend's attention ops take."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.masks import full_mask
from backend_plugin.core.plan import GroupPlan, Phase, StepPlan
from backend_plugin.devices.npu.base import KERNEL_BLOCK, upload
from backend_plugin.devices.reference.attention import PagedBatch
from backend_plugin.host.step.masks import step_mask

_MOST_REQUESTS = 4096  # in one call of fused attention


@dataclass(frozen=True)
class FusedCall:
    tokens: slice
    block_table: Tensor
    query_ends: list[int]  # cumulative
    seq_lens: list[int]  # per request


class KernelInputs:
    """The step as layers with one window see it. Each form is built when a layer first needs it.

    The cache is viewed in blocks of `KERNEL_BLOCK` tokens, whatever its own block size. Blocks that
    lie wholly behind the window may belong to another request by now, so they are left out, and
    positions count from the first block that remains.
    """

    def __init__(self, step: StepPlan, group: GroupPlan, window: int, device: torch.device) -> None:
        self._device, self._counts = device, np.diff(step.query_starts)
        # A window that hides no key is dropped, since it would rule out the faster ops.
        self.window = window if window < step.seq_lens.max() else 0
        behind = np.zeros_like(step.seq_lens)
        if self.window:
            behind = np.maximum(step.seq_lens - self._counts - window + 1, 0) // KERNEL_BLOCK
        self._step = replace(
            step,
            positions=step.positions - np.repeat(behind, self._counts) * KERNEL_BLOCK,
            seq_lens=step.seq_lens - behind * KERNEL_BLOCK,
        )
        self._blocks = -(-self._step.seq_lens // KERNEL_BLOCK)
        self._table = _kernel_table(group, behind, self._blocks)
        self.longest_query = int(self._counts.max())
        self.only_decodes = set(step.phases) == {Phase.DECODE}
        # A group with lengths of its own may have earlier keys even for a prefill.
        no_earlier_keys = np.array_equal(step.seq_lens, self._counts)
        self.only_prefills = no_earlier_keys and set(step.phases) == {Phase.PREFILL}
        self._calls: dict[int, list[FusedCall]] = {}
        self._masks: dict[tuple[str, torch.dtype], Tensor] = {}

    @cached_property
    def block_table(self) -> Tensor:
        return upload(self._table, self._device, np.int32)

    @cached_property
    def lengths_on_cpu(self) -> tuple[Tensor, Tensor]:
        """Each request's new tokens, and all its tokens. The ATB ops read both from CPU memory."""
        return torch.from_numpy(self._counts).int(), torch.from_numpy(self._step.seq_lens).int()

    def mask(self, dtype: torch.dtype) -> Tensor:
        """The mask for fused attention from CANN 8.3, or for the splitfuse op before it."""
        if ("step", dtype) not in self._masks:
            self._masks["step", dtype] = step_mask(self._step, dtype, self._device, self.window)
        return self._masks["step", dtype]

    def prefill_mask(self, dtype: torch.dtype) -> Tensor:
        """One square causal mask that all requests share.

        In bfloat16 the kernel scales the mask itself, so a hidden key is marked with 1.
        """
        if ("prefill", dtype) not in self._masks:
            longest = self.longest_query
            kind = torch.bool if dtype == torch.bfloat16 else dtype
            mask = full_mask(
                range(longest), [longest], kind, window=self.window, device=self._device
            )
            self._masks["prefill", dtype] = mask.to(dtype)
        return self._masks["prefill", dtype]

    def fused_calls(self, cache_blocks: int) -> list[FusedCall]:
        """Divide the step into calls of fused attention, usually one.

        A call may name no more blocks than the cache has, which shared prefixes can exceed.
        """
        if cache_blocks not in self._calls:
            starts = self._step.query_starts
            self._calls[cache_blocks] = [
                FusedCall(
                    slice(int(starts[first]), int(starts[end])),
                    upload(self._table[first:end], self._device, np.int32),
                    (starts[first + 1 : end + 1] - starts[first]).tolist(),
                    self._step.seq_lens[first:end].tolist(),
                )
                for first, end in _runs(self._blocks.tolist(), cache_blocks)
            ]
        return self._calls[cache_blocks]


@dataclass
class AttentionMetadata:
    """A group's attention metadata. Each tensor is sent to the device, without a wait, on use."""

    step: StepPlan  # as the group sees it
    group: GroupPlan
    device: torch.device
    plain: PagedBatch | None = None  # for the plain-torch path
    graph_slots: Tensor | None = None  # while a graph is captured: its own `padded_slots`
    _by_window: dict[int, KernelInputs] = field(default_factory=dict)
    fits_graphs = True  # a graph can hold the cache write of any step

    @property
    def slots(self) -> Tensor:
        return self._unpadded_slots if self.graph_slots is None else self.graph_slots

    def padded_slots(self, size: int) -> NDArray[np.int32]:
        """Padding is written to block 0, which no request owns. The op wants distinct slots."""
        slots = self.group.slots
        return np.concatenate([slots, np.arange(size - len(slots))]).astype(np.int32)

    @cached_property
    def _unpadded_slots(self) -> Tensor:
        return upload(self.group.slots, self.device, np.int32)

    def for_window(self, window: int) -> KernelInputs:
        if window not in self._by_window:
            self._by_window[window] = KernelInputs(self.step, self.group, window, self.device)
        return self._by_window[window]


def _kernel_table(
    group: GroupPlan, first: NDArray[np.int32], counts: NDArray[np.int32]
) -> NDArray[np.int64]:
    """For each request, `counts` kernel blocks from its `first`. The last one pads the row."""
    per_block = group.block_size // KERNEL_BLOCK
    wanted = first[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    columns, inside = np.divmod(wanted, per_block)
    return np.take_along_axis(group.block_table, columns, 1) * per_block + inside


def _runs(blocks: list[int], most_blocks: int) -> Iterator[tuple[int, int]]:
    first = total = 0
    for index, count in enumerate(blocks):
        if index > first and (total + count > most_blocks or index - first == _MOST_REQUESTS):
            yield first, index
            first, total = index, 0
        total += count
    yield first, len(blocks)

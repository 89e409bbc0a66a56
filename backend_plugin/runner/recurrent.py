"""Where a request's recurrent state is read and written.

A prefix hit expects a request's block i to hold the state after (i + 1) * block_size tokens. Until
the request is that long, the block holds its latest state. The scheduler adds one spare block for
each draft token, so that the state after every draft can be kept until it is known which drafts
were accepted. docs/kv-cache.md has an example.
"""

from collections.abc import Sequence

import numpy as np

from backend_plugin.core.plan import NO_SLOT, StatePlan, StepPlan
from backend_plugin.runner.request import Work

_NULL_BLOCK = 0


def plan_states(batch: Sequence[Work], group: int, block_size: int) -> StatePlan:
    reads = np.array([_read_slot(work, group, block_size) for work in batch], np.int32)
    writes = np.full(sum(work.count for work in batch), NO_SLOT, np.int32)
    end = 0
    for work in batch:
        end += work.count
        slots = _write_slots(work, group, block_size)
        writes[end - len(slots) : end] = slots
    return StatePlan(reads, writes)


def remember_states(batch: Sequence[Work], step: StepPlan) -> None:
    """Note in each request which slot holds the state after each length that it may resume from.

    Rejected drafts then need no rollback: the next step reads the last accepted token's slot.
    """
    groups = {i: group for i, group in step.groups.items() if isinstance(group, StatePlan)}
    if groups:
        for work, end_row in zip(batch, step.query_starts[1:].tolist(), strict=True):
            work.request.state_slots = {
                (index, work.end - back): int(group.write_slots[end_row - 1 - back])
                for index, group in groups.items()
                for back in range(len(work.drafts) + 1)
            }


def _read_slot(work: Work, group: int, block_size: int) -> int:
    request = work.request
    if request.computed == 0:
        return NO_SLOT  # whatever the block held before is never read
    by_position = request.block_ids[group][(request.computed - 1) // block_size]
    return request.state_slots.get((group, request.computed), by_position)


def _write_slots(work: Work, group: int, block_size: int) -> list[int]:
    """The slots for the states after the last known token and after each draft.

    A state that completes a block goes to that block. The others take the spare blocks in order.
    """
    blocks = work.request.block_ids[group]
    column = (work.end + work.placeholders - 1) // block_size
    spare, slots = blocks[column:], []
    for length in range(work.end - len(work.drafts), work.end + 1):
        completed = blocks[length // block_size - 1] if length % block_size == 0 else _NULL_BLOCK
        slots.append(completed)
        if completed != _NULL_BLOCK and completed in spare:
            spare.remove(completed)
    return [spare.pop(0) if slot == _NULL_BLOCK else slot for slot in slots]

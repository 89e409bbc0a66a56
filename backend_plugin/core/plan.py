"""The step plan: what one forward pass computes. It is built once and shared by all layers."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray


class Phase(Enum):
    """What a request does in a step. Nothing may guess this from a shape."""

    PREFILL = auto()  # known tokens, with nothing cached before them
    CHUNK = auto()  # known tokens, after a cached prefix
    DECODE = auto()  # the token sampled last
    VERIFY = auto()  # the token sampled last, then draft tokens


@dataclass(frozen=True)
class GroupLayout:
    """A cache group: layers that share each request's list of blocks."""

    block_size: int  # tokens in a block or, if recurrent, between two states that can be reused
    recurrent: bool = False


@dataclass(frozen=True)
class GroupPlan:
    """Where one cache group keeps the step's requests."""

    block_size: int
    block_table: NDArray[np.int32]  # [requests, blocks], padded with block 0
    slots: NDArray[np.int64]  # [tokens]: block * block_size + offset


NO_SLOT = -1


@dataclass(frozen=True)
class StatePlan:
    """Where one recurrent cache group keeps the step's states. A slot is a block of that group.

    A request reads before it writes, so both may name one slot. No two requests write the same
    slot, and none reads one that another writes.
    """

    read_slots: NDArray[np.int32]  # [requests]: the state to start from; NO_SLOT for zeros
    write_slots: NDArray[np.int32]  # [tokens]: for the state after that token; NO_SLOT to drop it


@dataclass(frozen=True)
class StepPlan:
    """Host arrays, so that reading them never waits for a device."""

    phases: tuple[Phase, ...]  # [requests]
    token_ids: NDArray[np.int64]  # [tokens], request after request
    positions: NDArray[np.int64]  # [tokens]
    query_starts: NDArray[np.int32]  # [requests + 1]: each request's first token, then the total
    seq_lens: NDArray[np.int32]  # [requests]: cached and new tokens together
    groups: dict[int, GroupPlan | StatePlan]  # by index; those that the pass uses

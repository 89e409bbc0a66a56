"""The step plan: what one forward pass computes. It is built once and shared by all layers."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

# The attention metadata that a device's `plan_attention` or `plan_recurrence` builds for one cache
# group. Each device has its own type for it, and shared code only hands it back to that device.
DeviceMetadata: TypeAlias = Any


class Phase(Enum):
    """What a request does in a step. Shapes cannot tell, as a prefill chunk may be one token."""

    PREFILL = auto()  # known tokens, with nothing cached before them
    CHUNK = auto()  # known tokens, after a cached prefix
    DECODE = auto()  # the token sampled last
    VERIFY = auto()  # the token sampled last, then draft tokens


@dataclass(frozen=True)
class GroupLayout:
    """A cache group: layers that share each request's list of blocks."""

    # Tokens per block. In a recurrent group, a prefix hit can restore a state every so many tokens.
    block_size: int
    recurrent: bool = False


@dataclass(frozen=True)
class GroupPlan:
    """Where one attention cache group keeps the step's requests."""

    block_size: int
    block_table: NDArray[np.int32]  # [requests, blocks], padded with block 0
    slots: NDArray[np.int64]  # [tokens]: block * block_size + offset
    # [requests]: the keys that each request has in `block_table`, the step's new ones included.
    # None where that is the whole sequence. `StepPlan.seen_by` gives the lengths in both cases.
    seq_lens: NDArray[np.int32] | None = None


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
    """The tokens of one forward pass, and where each cache group keeps them.

    The arrays are in CPU memory, so that reading them never waits for a device.
    """

    phases: tuple[Phase, ...]  # [requests]
    token_ids: NDArray[np.int64]  # [tokens], request after request
    positions: NDArray[np.int64]  # [tokens]
    query_starts: NDArray[np.int32]  # [requests + 1]: each request's first token, then the total
    seq_lens: NDArray[np.int32]  # [requests]: cached and new tokens together
    groups: dict[int, GroupPlan | StatePlan]  # the groups that the pass uses, by index

    def seen_by(self, group: GroupPlan) -> Self:
        """This step with the group's own lengths, for building attention metadata and masks.

        Positions move with the lengths, so that a request's last token is still its last key.
        They are then places in the group's block table, and of no use to rotary embeddings.
        """
        if group.seq_lens is None or group.seq_lens is self.seq_lens:
            return self
        shifts = np.repeat(group.seq_lens - self.seq_lens, np.diff(self.query_starts))
        positions = self.positions.copy()
        positions[: len(shifts)] += shifts  # any further rows are padding
        return replace(self, positions=positions, seq_lens=group.seq_lens)

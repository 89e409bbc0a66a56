"""Remembers the items that could not be encoded, for as long as the prefix cache may hold them.

A failed request still runs to the end of its step, with filler in the item's place, and the
scheduler caches its blocks under the item's identifier. A later request with the same item could
hit them and never reach the encoder, so it has to fail as the first one did.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from weakref import WeakValueDictionary

BlockTables = Iterable[Iterable[int]]


@dataclass(frozen=True)
class Failure:
    reason: str


class FailedItems:
    """A failure lives while a request or a cache block refers to it, which bounds their number."""

    def __init__(self) -> None:
        self.by_identifier: WeakValueDictionary[str, Failure] = WeakValueDictionary()
        self._by_block: dict[int, Sequence[Failure]] = {}

    def mark_corrupt(self, blocks: BlockTables, failures: Iterable[Failure]) -> None:
        """Remembers that these blocks are computed with filler in place of these failed items."""
        self._by_block.update(dict.fromkeys(chain.from_iterable(blocks), tuple(failures)))

    def reuse(self, blocks: BlockTables) -> None:
        """Forgets the failures of blocks that a new request has taken."""
        if self._by_block:
            for block in chain.from_iterable(blocks):
                self._by_block.pop(block, None)

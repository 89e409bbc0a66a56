"""Guesses that the text goes on as it did when its last few tokens appeared before."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from backend_plugin.runner.step import ForwardPass, StepResult


@dataclass(frozen=True)
class NgramProposer:
    shortest: int
    longest: int

    def propose(
        self, forward: ForwardPass, result: StepResult, counts: Sequence[int]
    ) -> list[list[int]]:
        pairs = zip(forward.batch, counts, strict=True)
        return [self.continuation(work.request.token_ids, n) if n else [] for work, n in pairs]

    def continuation(self, token_ids: list[int], count: int) -> list[int]:
        """Finds the longest suffix that occurred before, and returns what followed it last time."""
        packed = array("i", token_ids)
        text, width = packed.tobytes(), packed.itemsize
        for size in range(min(self.longest, len(token_ids) - 1), self.shortest - 1, -1):
            ending, limit = text[-size * width :], len(text) - width
            while (found := text.rfind(ending, 0, limit)) >= 0:
                if found % width == 0:
                    # A match close to the end means that the text is looping, so repeat the loop.
                    after = found // width + size
                    return list(islice(cycle(token_ids[after : after + count]), count))
                limit = found + len(ending) - 1
        return []

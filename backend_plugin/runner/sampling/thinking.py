"""Ends a request's reasoning once it has used up its `thinking_token_budget`."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkingMarkers:
    start: list[int]
    end: list[int]  # what the model writes to end its reasoning
    forced_end: list[int]  # what it is made to write, which may be a phrase and then `end`


class ThinkingBudget:
    """Reasoning is every token after the last start marker, if no end marker has followed it.

    The marker may be in the prompt, and the prompt's tokens after it then count too.
    """

    def __init__(self, budget: int, markers: ThinkingMarkers) -> None:
        self._budget, self._markers = budget, markers
        # A marker can span several tokens, so each search goes back over this many.
        self._overlap = max(map(len, (markers.start, markers.end, markers.forced_end))) - 1
        self._searched = 0
        self._last = (-1, -1)  # where the last start and end markers of the searched tokens begin

    def forced_token(self, token_ids: list[int], drafts: Sequence[int]) -> int | None:
        """The token that must follow `token_ids` and `drafts`, or None if the model may choose.

        From one call to the next, `token_ids` may only grow.
        """
        first = max(self._searched - self._overlap, 0)
        recent = token_ids[first:]
        self._searched, self._last = len(token_ids), self._last_markers(recent, first)
        recent += drafts
        start, end = self._last_markers(recent, first) if drafts else self._last
        used = first + len(recent) - start - len(self._markers.start)
        if start <= end or used < self._budget:
            return None
        forced = self._markers.forced_end
        written = (n for n in range(len(forced) - 1, 0, -1) if recent[-n:] == forced[:n])
        return forced[next(written, 0)]

    def _last_markers(self, recent: list[int], first: int) -> tuple[int, int]:
        def last(marker: list[int], earlier: int) -> int:
            for index in range(len(recent) - len(marker), -1, -1):
                if recent[index] == marker[0] and recent[index : index + len(marker)] == marker:
                    return first + index
            return earlier

        return last(self._markers.start, self._last[0]), last(self._markers.end, self._last[1])

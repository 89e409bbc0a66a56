"""Counts a request's tokens for its penalties, in time that does not grow with its length."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class SeenTokens:
    def __init__(self, prompt: Sequence[int], prompt_len: int) -> None:
        self._places = {token: place for place, token in enumerate(dict.fromkeys(prompt))}
        self._prompt_places, self._prompt_len = len(self._places), prompt_len
        self._table = np.zeros((len(self._places) + 1, 2), np.int32)
        self._table[:-1, 0] = list(self._places)
        self._counted = prompt_len

    def forget_output(self) -> None:
        """Call this if tokens have been dropped from the request's end."""
        self._places = dict(list(self._places.items())[: self._prompt_places])
        self._table[:, 1], self._counted = 0, self._prompt_len

    def table(self, tokens: Sequence[int], assumed: Sequence[int]) -> NDArray[np.int32]:
        """`Penalties.seen` for the request's `tokens`, followed by the drafts in `assumed`."""
        for token in tokens[self._counted :]:
            place = self._places.setdefault(token, len(self._places))
            if place == len(self._table):
                self._table = np.concatenate([self._table, np.zeros_like(self._table)])
            self._table[place] = token, self._table[place, 1] + 1
        self._counted = len(tokens)
        table = self._table[: len(self._places)]
        if not assumed:
            return table
        drafts = Counter(assumed)
        new = [pair for pair in drafts.items() if pair[0] not in self._places]
        table = np.concatenate([table, np.array(new, np.int32).reshape(-1, 2)])
        for token in drafts.keys() & self._places.keys():
            table[self._places[token], 1] += drafts[token]
        return table

"""The scores that are reported beside tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class ScoreMode:
    """Which scores to report."""

    processed: bool = False  # true for scores after the rules, temperature and truncation
    normalised: bool = True  # true for log-probabilities, false for logits

    def scores(self, logits: Tensor) -> Tensor:
        """Returns a new tensor, so the caller may go on changing `logits`."""
        return logits.log_softmax(1) if self.normalised else logits.clone()


class Logprobs(NamedTuple):
    """Per row: the chosen token in column 0, then the alternatives."""

    token_ids: NDArray[np.int32]
    scores: NDArray[np.float32]
    ranks: NDArray[np.int32]  # of the chosen token, from 1

    @classmethod
    def zeros(cls, rows: int, alternatives: int) -> "Logprobs":
        shape = (rows, alternatives + 1)
        return cls(np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(rows, np.int32))

    def fill(self, rows: slice | list[int], part: "Logprobs") -> None:
        width = part.token_ids.shape[1]
        self.token_ids[rows, :width] = part.token_ids
        self.scores[rows, :width] = part.scores
        self.ranks[rows] = part.ranks


def gather_logprobs(scores: Tensor, chosen: Tensor, alternatives: Tensor) -> Logprobs:
    """`scores` is [rows, vocab], `chosen` is [rows] and `alternatives` is [rows, count]."""
    token_ids = torch.cat([chosen.unsqueeze(1), alternatives], 1)
    picked = scores.gather(1, token_ids)
    # torch first copies the mask into the sum's dtype, and the default, int64, is twice as large.
    ranks = (scores > picked[:, :1]).sum(1, dtype=torch.int32) + 1
    return Logprobs(token_ids.int().cpu().numpy(), picked.cpu().numpy(), ranks.cpu().numpy())

"""Collects the scores of the tokens that a request names for each position of its prompt."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.runner.sampling.logit_parts import logits_in_parts
from backend_plugin.runner.sampling.logprobs import ScoreMode


class CandidateScores:
    def __init__(self, candidates: NDArray[np.int32], start: int) -> None:
        """Row i of `candidates` is scored at position `start` + i. An id of -1 is padding."""
        self._candidates, self._start = candidates, start
        self.result = torch.empty(candidates.shape, dtype=torch.float32)

    def add(
        self,
        position: int,
        hidden: Tensor,
        compute_logits: Callable[[Tensor], Tensor],
        mode: ScoreMode,
    ) -> None:
        """Scores the candidates that follow `hidden`, whose first row is at `position`."""
        first = max(position - self._start, 0)
        scored = hidden[max(self._start - position, 0) :][: max(len(self.result) - first, 0)]
        for part, logits in logits_in_parts(scored, compute_logits):
            rows = slice(first + part.start, first + part.stop)
            ids = torch.from_numpy(self._candidates[rows].astype(np.int64)).to(logits.device)
            scores = mode.scores(logits).gather(1, ids.clamp(min=0))
            self.result[rows] = scores.masked_fill(ids < 0, -math.inf).cpu()

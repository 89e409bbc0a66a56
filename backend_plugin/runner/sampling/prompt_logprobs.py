"""Collects the logprobs of a prompt's own tokens, across chunks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backend_plugin.runner.sampling.logprobs import Logprobs, ScoreMode, gather_logprobs

# Logits for a whole chunk would take gigabytes.
LOGIT_ROWS_AT_ONCE = 128


class PromptLogprobs:
    def __init__(self, prompt: Sequence[int], alternatives: int) -> None:
        self._next_tokens = prompt[1:]
        self._alternatives = alternatives
        self.result = Logprobs.zeros(len(self._next_tokens), alternatives)

    def add(
        self,
        position: int,
        hidden: Tensor,
        compute_logits: Callable[[Tensor], Tensor],
        mode: ScoreMode,
    ) -> None:
        """Score the tokens that follow `hidden`, whose first row is at `position`."""
        end = min(position + len(hidden), len(self._next_tokens))
        for start in range(position, end, LOGIT_ROWS_AT_ONCE):
            stop = min(start + LOGIT_ROWS_AT_ONCE, end)
            scores = mode.scores(compute_logits(hidden[start - position : stop - position]))
            chosen = torch.tensor(self._next_tokens[start:stop], device=scores.device)
            likeliest = scores.topk(self._alternatives).indices
            self.result.fill(slice(start, stop), gather_logprobs(scores, chosen, likeliest))

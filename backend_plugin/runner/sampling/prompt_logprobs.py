"""Collects the logprobs of a prompt's own tokens, across chunks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backend_plugin.runner.sampling.logit_parts import logits_in_parts
from backend_plugin.runner.sampling.logprobs import Logprobs, ScoreMode, gather_logprobs


class PromptLogprobs:
    def __init__(self, prompt: Sequence[int], alternatives: int, start: int = 0) -> None:
        """The tokens up to and including position `start` are not scored."""
        self._next_tokens, self._start = prompt[start + 1 :], start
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
        first = max(position - self._start, 0)
        scored = hidden[max(self._start - position, 0) :][: max(len(self._next_tokens) - first, 0)]
        for part, logits in logits_in_parts(scored, compute_logits):
            start, stop, scores = first + part.start, first + part.stop, mode.scores(logits)
            chosen = torch.tensor(self._next_tokens[start:stop], device=scores.device)
            likeliest = scores.topk(self._alternatives).indices
            self.result.fill(slice(start, stop), gather_logprobs(scores, chosen, likeliest))

"""A request's biases, penalties and bans, applied to one row of logits."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from backend_plugin.runner.sampling.settings import SamplingSettings

_LARGEST_PENALTY = 1e30  # a larger one acts the same, and might not fit in float32
_LARGEST_LOGIT = 1e33  # still finite in float32 after the lowest temperature, 1e-5


class LogitRules:
    def __init__(self, settings: SamplingSettings, prompt: Sequence[int]) -> None:
        self._settings = settings
        self._prompt_tokens = set(prompt) if settings.repetition_penalty != 1 else set()
        self._counts_output = bool(settings.frequency_penalty or settings.presence_penalty)
        self._always_applies = bool(
            settings.allowed_token_ids
            or settings.logit_bias
            or settings.bad_words
            or settings.repetition_penalty != 1
            or self._counts_output
        )

    def applies(self, output_len: int) -> bool:
        return self._always_applies or output_len < self._settings.min_tokens

    def apply(self, logits: Tensor, output: list[int]) -> None:
        """Change `logits`, float32 [vocab], in place for the token that follows `output`."""
        settings = self._settings
        if settings.allowed_token_ids:
            allowed = _indices(settings.allowed_token_ids, logits)
            kept = logits[allowed]
            logits.fill_(-math.inf)
            logits[allowed] = kept
        if bias := settings.logit_bias:
            logits[_indices(list(bias), logits)] += logits.new_tensor(list(bias.values()))
        if (penalty := settings.repetition_penalty) != 1:
            seen = _indices(list(self._prompt_tokens.union(output)), logits)
            values = logits[seen]
            # An extreme penalty must neither revive a banned token, as -inf * 0 = NaN would, nor
            # ban an allowed one by overflowing.
            penalty = min(max(penalty, 1 / _LARGEST_PENALTY), _LARGEST_PENALTY)
            penalised = torch.where(values > 0, values / penalty, values * penalty)
            bounded = penalised.clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT)
            logits[seen] = torch.where(values == -math.inf, values, bounded)
        if self._counts_output and output:
            counts = Counter(output)
            logits[_indices(list(counts), logits)] -= (
                logits.new_tensor(list(counts.values())) * settings.frequency_penalty
                + settings.presence_penalty
            )
        if banned := self._banned(output):
            remaining = logits.index_fill(0, _indices(banned, logits), -math.inf)
            # If a grammar allows only banned tokens, the ban gives way, since vLLM would reject any
            # token outside the grammar.
            logits.copy_(torch.where(remaining.amax() > -math.inf, remaining, logits))

    def _banned(self, output: list[int]) -> list[int]:
        settings = self._settings
        banned = list(settings.stop_token_ids) if len(output) < settings.min_tokens else []
        for *start, last in settings.bad_words:
            if not start or output[-len(start) :] == start:
                banned.append(last)
        return banned


def _indices(token_ids: Sequence[int], logits: Tensor) -> Tensor:
    return torch.tensor(token_ids, dtype=torch.int64, device=logits.device)

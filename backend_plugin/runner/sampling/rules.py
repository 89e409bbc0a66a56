"""A request's biases, penalties and bans."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from backend_plugin.core.sampling import Penalties
from backend_plugin.runner.sampling.seen_tokens import SeenTokens
from backend_plugin.runner.sampling.settings import SamplingSettings

_LARGEST_PENALTY = 1e30  # a larger one acts the same, and might not fit in float32


class LogitRules:
    """Biases apply first, then penalties, and then bans.

    A row's token follows `tokens`, which are the prompt and the output so far, and then the
    drafts in `assumed`.
    """

    def __init__(self, settings: SamplingSettings, prompt_len: int, prompt: Sequence[int]) -> None:
        """`prompt` has the tokens that draw a repetition penalty from the start."""
        self._settings, self._prompt_len = settings, prompt_len
        repeats = settings.repetition_penalty != 1
        self._seen = None
        if repeats or settings.frequency_penalty or settings.presence_penalty:
            self._seen = SeenTokens(prompt if repeats else (), prompt_len)
        self.has_biases = bool(settings.allowed_token_ids or settings.logit_bias)

    def forget_output(self) -> None:
        if self._seen:
            self._seen.forget_output()

    def apply_biases(self, logits: Tensor) -> None:
        if allowed_ids := self._settings.allowed_token_ids:
            allowed = _indices(allowed_ids, logits)
            kept = logits[allowed]
            logits.fill_(-math.inf)
            logits[allowed] = kept
        if bias := self._settings.logit_bias:
            logits[_indices(list(bias), logits)] += logits.new_tensor(list(bias.values()))

    def penalties(self, tokens: Sequence[int], assumed: Sequence[int]) -> Penalties | None:
        if self._seen is None:
            return None
        settings = self._settings
        return Penalties(
            self._seen.table(tokens, assumed),
            min(max(settings.repetition_penalty, 1 / _LARGEST_PENALTY), _LARGEST_PENALTY),
            settings.frequency_penalty,
            settings.presence_penalty,
        )

    def banned(self, tokens: Sequence[int], assumed: Sequence[int]) -> list[int]:
        settings, output_len = self._settings, len(tokens) - self._prompt_len + len(assumed)
        banned = list(settings.stop_token_ids) if output_len < settings.min_tokens else []
        for *start, last in settings.bad_words:
            recent = [*tokens[max(self._prompt_len, len(tokens) - len(start)) :], *assumed]
            if not start or recent[-len(start) :] == start:
                banned.append(last)
        return banned


def ban(logits: Tensor, token_ids: Sequence[int]) -> None:
    """If a grammar allows only these tokens, the ban gives way. vLLM would reject any other."""
    banned = _indices(token_ids, logits)
    before = logits[banned]
    logits[banned] = -math.inf
    logits[banned] = before.masked_fill(logits.amax() > -math.inf, -math.inf)


def _indices(token_ids: Sequence[int], logits: Tensor) -> Tensor:
    return torch.tensor(token_ids, dtype=torch.int64, device=logits.device)

"""Chooses one token for each row of logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.runner.request import Request
from backend_plugin.runner.sampling.distribution import (
    draw,
    likeliest_tokens,
    token_weights,
    uniform,
)
from backend_plugin.runner.sampling.grammar import apply_grammar_mask
from backend_plugin.runner.sampling.logprobs import Logprobs, ScoreMode, gather_logprobs

_FORCED_LOGIT = 1e9  # vLLM's value, which shows under --logprobs-mode processed_logits


@dataclass(frozen=True)
class Row:
    """One token to sample. It follows the request's tokens and then the drafts in `assumed`."""

    request: Request
    assumed: Sequence[int] = ()
    grammar_mask: NDArray[np.int32] | None = None

    @property
    def output_len(self) -> int:
        return self.request.output_len + len(self.assumed)

    @property
    def output(self) -> list[int]:
        return [*self.request.token_ids[self.request.prompt_len :], *self.assumed]


@dataclass(frozen=True)
class Sampler:
    mode: ScoreMode
    masked_token_ids: Sequence[int] = ()  # never sampled, for any request

    def sample(self, logits: Tensor, rows: Sequence[Row]) -> tuple[list[int], Logprobs | None]:
        """Returns the tokens, and their logprobs if any request wants them.

        `logits` is float32 [rows, vocab], and is overwritten. A request with logits processors
        must have all its rows in one call.
        """
        self._mask(logits, rows)
        forced = _forced_tokens(logits, rows)
        scored = [i for i, row in enumerate(rows) if row.request.sampling.logprobs is not None]
        scores = self.mode.scores(logits[scored]) if scored and not self.mode.processed else None

        for index, row in enumerate(rows):
            if row.request.rules.applies(row.output_len):
                row.request.rules.apply(logits[index], row.output)
        self._run_processors(logits, rows)
        for index, token in forced.items():
            logits[index] = -math.inf
            logits[index, token] = _FORCED_LOGIT
        tokens = self._choose(logits, rows, keep_processed=bool(scored) and scores is None)
        if not scored:
            return tokens.tolist(), None
        if scores is None:
            scores = self.mode.scores(logits[scored])
        return tokens.tolist(), _report(scores, tokens, scored, rows)

    def _mask(self, logits: Tensor, rows: Sequence[Row]) -> None:
        if self.masked_token_ids:
            logits[:, self.masked_token_ids] = -math.inf
        for index, row in enumerate(rows):
            if row.grammar_mask is not None:
                apply_grammar_mask(logits[index], row.grammar_mask)

    def _run_processors(self, logits: Tensor, rows: Sequence[Row]) -> None:
        for end, row in enumerate(rows, 1):
            request = row.request
            if request.processors is None or (end < len(rows) and rows[end].request is request):
                continue
            own = slice(end - len(row.assumed) - 1, end)
            request.processors.apply(logits[own], request.token_ids, row.assumed)
            if request.processors.declined:
                request.processors = None
            else:
                # vLLM would reject a token outside the grammar, so a processor cannot revive one.
                self._mask(logits[own], rows[own])

    @staticmethod
    def _choose(logits: Tensor, rows: Sequence[Row], keep_processed: bool) -> Tensor:
        """With `keep_processed`, the temperature and truncation are also written to `logits`."""
        tokens = likeliest_tokens(logits)
        drawn = [index for index, row in enumerate(rows) if row.request.sampling.temperature > 0]
        if drawn:
            settings = [rows[index].request.sampling for index in drawn]
            weights = token_weights(logits if len(drawn) == len(rows) else logits[drawn], settings)
            uniforms = [uniform(rows[i].request.sampling.seed, rows[i].output_len) for i in drawn]
            tokens[drawn] = draw(weights, uniforms)
            if keep_processed:
                temperatures = logits.new_tensor([[setting.temperature] for setting in settings])
                logits[drawn] = (logits[drawn] / temperatures).masked_fill(weights == 0, -math.inf)
        return tokens


def _forced_tokens(masked: Tensor, rows: Sequence[Row]) -> dict[int, int]:
    """The token that a spent thinking budget demands, by row. It waits while a mask forbids it."""
    forced = {}
    for index, row in enumerate(rows):
        if budget := row.request.thinking:
            token = budget.forced_token(row.request.token_ids, row.assumed)
            if token is not None and masked[index, token] > -math.inf:
                forced[index] = token
    return forced


def _report(scores: Tensor, tokens: Tensor, scored: list[int], rows: Sequence[Row]) -> Logprobs:
    """`scores` has a row for each index in `scored`; the result has one for each of `rows`."""
    settings = [rows[index].request.sampling for index in scored]
    width = max(len(setting.logprob_token_ids) or setting.logprobs or 0 for setting in settings)
    alternatives = torch.zeros(len(scored), width, dtype=torch.int64, device=scores.device)
    likeliest = scores.topk(min(width, scores.shape[1])).indices
    alternatives[:, : likeliest.shape[1]] = likeliest
    for row, setting in zip(alternatives, settings, strict=True):
        if named := setting.logprob_token_ids:
            row[: len(named)] = row.new_tensor(named)
    report = Logprobs.zeros(len(rows), width)
    report.fill(scored, gather_logprobs(scores, tokens[scored], alternatives))
    return report

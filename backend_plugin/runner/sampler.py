"""Chooses one token for each row of logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.sampling import Draw, SamplingOps
from backend_plugin.runner.request import Request
from backend_plugin.runner.sampling.logprobs import Logprobs, ScoreMode, gather_logprobs
from backend_plugin.runner.sampling.random_numbers import uniform
from backend_plugin.runner.sampling.rules import ban

_FORCED_LOGIT = 1e9  # vLLM's value, which shows under --logprobs-mode processed_logits
_LARGEST_TOP_K = 2**31  # above any vocabulary, and within the range of a float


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
    def draw(self) -> Draw:
        own = self.request.sampling
        if own.temperature == 0:
            return Draw()
        top_k, number = min(own.top_k, _LARGEST_TOP_K), uniform(own.seed, self.output_len)
        return Draw(own.temperature, top_k, own.top_p, own.min_p, number)


@dataclass(frozen=True)
class Sampler:
    ops: SamplingOps
    mode: ScoreMode
    masked_token_ids: Sequence[int] = ()  # never sampled, for any request

    def choose(self, logits: Tensor, rows: Sequence[Row]) -> tuple[Tensor, Tensor, Logprobs | None]:
        """Returns each row's token, its best logit after the request's rules, and any logprobs.

        `logits` is float32 [rows, vocab], and is overwritten. The first two results stay on its
        device. A request with logits processors must have all its rows in one call.
        """
        self._mask(logits, rows)
        forced = _forced_tokens(logits, rows)
        scored = [i for i, row in enumerate(rows) if row.request.sampling.logprobs is not None]
        scores = self.mode.scores(logits[scored]) if scored and not self.mode.processed else None

        self._apply_rules(logits, rows)
        self._run_processors(logits, rows)
        for index, token in forced.items():
            logits[index] = -math.inf
            logits[index, token] = _FORCED_LOGIT
        keep_processed = bool(scored) and scores is None
        tokens, best = self.ops.choose_tokens(logits, [row.draw for row in rows], keep_processed)
        if keep_processed:
            scores = self.mode.scores(logits[scored])
        report = None if scores is None else _report(scores, tokens, scored, rows)
        return tokens, best, report

    def _mask(self, logits: Tensor, rows: Sequence[Row]) -> None:
        if self.masked_token_ids:
            logits[:, self.masked_token_ids] = -math.inf
        masks = {i: row.grammar_mask for i, row in enumerate(rows) if row.grammar_mask is not None}
        self.ops.mask_logits(logits, masks)

    def _apply_rules(self, logits: Tensor, rows: Sequence[Row]) -> None:
        penalties = {}
        for index, row in enumerate(rows):
            rules = row.request.rules
            if rules.has_biases:
                rules.apply_biases(logits[index])
            if own := rules.penalties(row.request.token_ids, row.assumed):
                penalties[index] = own
        self.ops.penalise_logits(logits, penalties)
        for index, row in enumerate(rows):
            if banned := row.request.rules.banned(row.request.token_ids, row.assumed):
                ban(logits[index], banned)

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

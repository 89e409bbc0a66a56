"""Finishes a step: from the model's hidden states to each request's new tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.plan import StepPlan
from backend_plugin.runner.recurrent import remember_states
from backend_plugin.runner.request import Work
from backend_plugin.runner.sampler import Row, Sampler
from backend_plugin.runner.sampling.logit_parts import logits_in_parts
from backend_plugin.runner.sampling.logprobs import Logprobs, ScoreMode

# Takes this rank's choices and returns the first rank's. Tensor-parallel ranks must all choose the
# same tokens and draft counts, but their timings differ, and so may rounding on different CPUs.
Agree = Callable[[list[int]], list[int]]


@dataclass(frozen=True)
class ForwardPass:
    batch: Sequence[Work]
    plan: StepPlan
    hidden: Tensor  # [tokens, hidden size]
    features: Tensor  # [tokens, any size]: what a draft head reads; often `hidden`


@dataclass
class StepResult:
    token_ids: list[list[int]]  # per request; empty in the middle of a prompt
    logprobs: Logprobs | None = None  # a row for each of those tokens
    prompt_logprobs: dict[str, Logprobs] = field(default_factory=dict)
    candidate_scores: dict[str, Tensor] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # why each of these requests must end
    # The ids of the requests whose new tokens are meaningless.
    corrupted: set[str] = field(default_factory=set)  # their logits held NaN
    cornered: set[str] = field(default_factory=set)  # their own rules forbade every token
    nans: dict[str, int] = field(default_factory=dict)  # in each request's logits, if counted


def rows_for_logits(batch: Sequence[Work], plan: StepPlan) -> list[int]:
    """The rows of the hidden states that `finish_step` may read."""
    rows = list[int]()
    for work, end in zip(batch, plan.query_starts[1:].tolist(), strict=True):
        scores_prompt = work.request.prompt_logprobs or work.request.candidate_scores
        count = work.count if scores_prompt else work.samples * (len(work.drafts) + 1)
        rows += range(end - count, end)
    return rows


def finish_step(
    forward: ForwardPass,
    compute_logits: Callable[[Tensor], Tensor],
    sampler: Sampler,
    grammar_masks: Mapping[str, NDArray[np.int32]],
    agree: Agree = list,
    *,
    count_nans: bool = False,
) -> StepResult:
    """Samples, verifies any drafts, and appends the new tokens to their requests.

    `compute_logits` must return float32. `grammar_masks` has, for each request with structured
    output, one row for each token that the request may gain in this step.
    """
    result = StepResult([[] for _ in forward.batch])
    ends = forward.plan.query_starts[1:].tolist()
    rows, hidden_rows = [], list[int]()
    for work, end in zip(forward.batch, ends, strict=True):
        request = work.request
        if request.failure:
            result.failures[request.id] = request.failure
        elif request.prompt_logprobs or request.candidate_scores:
            hidden = forward.hidden[end - work.count : end]
            _score_prompt(work, hidden, compute_logits, sampler.mode, result)
        if work.samples:
            masks = grammar_masks.get(request.id)
            places = (
                len(work.drafts) + 1 if masks is None else min(len(work.drafts) + 1, len(masks))
            )
            for assumed in range(places):
                mask = None if masks is None else masks[assumed]
                rows.append(Row(request, work.drafts[:assumed], mask))
                hidden_rows.append(end - len(work.drafts) - 1 + assumed)
    if rows:
        hidden = forward.hidden if len(rows) == ends[-1] else forward.hidden[hidden_rows]
        sampled = _sample_rows(hidden, rows, compute_logits, sampler, count_nans)
        sampled.tokens = agree(sampled.tokens)
        _keep_accepted(forward.batch, rows, sampled, result)
    remember_states(forward.batch, forward.plan)
    return result


def _score_prompt(
    work: Work,
    hidden: Tensor,
    compute_logits: Callable[[Tensor], Tensor],
    mode: ScoreMode,
    result: StepResult,
) -> None:
    request = work.request
    if logprobs := request.prompt_logprobs:
        logprobs.add(request.computed, hidden, compute_logits, mode)
        if work.samples:
            result.prompt_logprobs[request.id], request.prompt_logprobs = logprobs.result, None
    if scores := request.candidate_scores:
        scores.add(request.computed, hidden, compute_logits, mode)
        if work.samples:
            result.candidate_scores[request.id], request.candidate_scores = scores.result, None


@dataclass
class _Sampled:
    """What sampling gave. Each list has one entry for each `Row`."""

    tokens: list[int] = field(default_factory=list)
    best_logits: list[float] = field(default_factory=list)  # after the request's rules
    nans: list[int] = field(default_factory=list)  # empty unless they are counted
    logprobs: Logprobs | None = None


def _sample_rows(
    hidden: Tensor,
    rows: Sequence[Row],
    compute_logits: Callable[[Tensor], Tensor],
    sampler: Sampler,
    count_nans: bool,
) -> _Sampled:
    sampled, reports = _Sampled(), []
    joined = {index for index, row in enumerate(rows) if row.assumed and row.request.processors}
    for part, logits in logits_in_parts(hidden, compute_logits, joined):
        if count_nans:
            sampled.nans += logits.isnan().sum(1, dtype=torch.int32).tolist()
        tokens, report, best_logits = sampler.sample(logits, rows[part])
        sampled.tokens += tokens
        sampled.best_logits += best_logits
        if report is not None:
            reports.append((part, report))
    if reports:
        width = max(report.token_ids.shape[1] for _, report in reports)
        sampled.logprobs = Logprobs.zeros(len(rows), width - 1)
        for part, report in reports:
            sampled.logprobs.fill(part, report)
    return sampled


def _keep_accepted(
    batch: Sequence[Work], rows: Sequence[Row], sampled: _Sampled, result: StepResult
) -> None:
    kept = _accepted_rows(rows, sampled.tokens)
    outputs = dict(zip((work.request for work in batch), result.token_ids, strict=True))
    for index in kept:
        request, best = rows[index].request, sampled.best_logits[index]
        outputs[request].append(sampled.tokens[index])
        request.token_ids.append(sampled.tokens[index])
        failures = request.processors.failures if request.processors else None
        if failures and (reason := failures.get(len(rows[index].assumed))):
            result.failures.setdefault(request.id, reason)
        elif math.isnan(best):
            result.corrupted.add(request.id)
        elif best == -math.inf:
            result.cornered.add(request.id)
        if sampled.nans:
            result.nans[request.id] = result.nans.get(request.id, 0) + sampled.nans[index]
    if (logprobs := sampled.logprobs) is not None:
        result.logprobs = Logprobs(
            logprobs.token_ids[kept], logprobs.scores[kept], logprobs.ranks[kept]
        )


def _accepted_rows(rows: Sequence[Row], tokens: Sequence[int]) -> list[int]:
    """Returns the rows whose assumed drafts all equal the tokens that were sampled before them.

    Every token is sampled just as it would be without drafts, so speculation changes no answer,
    even for a seeded request. A draft is accepted with the probability that the target model gives
    it. For a drafter that does not sample, no lossless rule can accept more.
    """
    return [
        index
        for index, row in enumerate(rows)
        if list(row.assumed) == tokens[index - len(row.assumed) : index]
    ]

"""Finishes a step: from the model's hidden states to each request's new tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.plan import StepPlan
from backend_plugin.runner.head import Head, SampledPart
from backend_plugin.runner.recurrent import remember_states
from backend_plugin.runner.request import Work
from backend_plugin.runner.sampler import Row, Sampler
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
    # True if a padded step has left `hidden` on the device, with one row for each request: that of
    # its last token. Rows of padding follow.
    only_last: bool = False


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


@dataclass(frozen=True)
class SampledStep:
    """A step whose tokens have been sampled, though perhaps only on the device."""

    batch: Sequence[Work]
    rows: Sequence[Row]
    parts: Sequence[SampledPart]
    row_failures: Mapping[int, str]  # why a row's request must end, if that row is accepted
    result: StepResult  # what is known without the tokens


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
    head = Head(compute_logits, sampler, count_nans)
    return complete_step(sample_step(forward, head, grammar_masks), agree)


def sample_step(
    forward: ForwardPass, head: Head, grammar_masks: Mapping[str, NDArray[np.int32]]
) -> SampledStep:
    """The first half of `finish_step`, which needs no token from the device."""
    result = StepResult([[] for _ in forward.batch])
    ends = forward.plan.query_starts[1:].tolist()
    if forward.only_last:
        ends = list(range(1, len(ends) + 1))
    rows, hidden_rows = [], list[int]()
    for work, end in zip(forward.batch, ends, strict=True):
        request = work.request
        if request.failure:
            result.failures[request.id] = request.failure
        elif request.prompt_logprobs or request.candidate_scores:
            hidden = forward.hidden[end - work.count : end]
            _score_prompt(work, hidden, head.compute_logits, head.sampler.mode, result)
        if work.samples:
            masks = grammar_masks.get(request.id)
            places = (
                len(work.drafts) + 1 if masks is None else min(len(work.drafts) + 1, len(masks))
            )
            for assumed in range(places):
                mask = None if masks is None else masks[assumed]
                rows.append(Row(request, work.drafts[:assumed], mask))
                hidden_rows.append(end - len(work.drafts) - 1 + assumed)
    parts = list(head.sample(forward.hidden, hidden_rows, rows, forward.only_last)) if rows else []
    failures = {
        index: reason
        for index, row in enumerate(rows)
        if (own := row.request.processors) and (reason := own.failures.get(len(row.assumed)))
    }
    remember_states(forward.batch, forward.plan)
    return SampledStep(forward.batch, rows, parts, failures, result)


def complete_step(step: SampledStep, agree: Agree) -> StepResult:
    """The second half, which waits for the tokens."""
    if step.rows:
        accept_tokens(step, agree(_joined(step.parts, lambda part: part.tokens)))
        for work, tokens in zip(step.batch, step.result.token_ids, strict=True):
            work.request.token_ids += tokens
    return step.result


def accept_tokens(step: SampledStep, tokens: Sequence[int]) -> StepResult:
    """Completes the step's result from each row's token. It changes no request."""
    rows, result = step.rows, step.result
    kept = _accepted_rows(rows, tokens)
    best_logits = _joined(step.parts, lambda part: part.best_logits)
    nans = [count for part in step.parts for count in part.nans]
    outputs = dict(zip((work.request for work in step.batch), result.token_ids, strict=True))
    for index in kept:
        request, best = rows[index].request, best_logits[index]
        outputs[request].append(tokens[index])
        if index in step.row_failures:
            result.failures.setdefault(request.id, step.row_failures[index])
        elif math.isnan(best):
            result.corrupted.add(request.id)
        elif best == -math.inf:
            result.cornered.add(request.id)
        if nans:
            result.nans[request.id] = result.nans.get(request.id, 0) + nans[index]
    result.logprobs = _kept_logprobs(step, kept)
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


def _joined(parts: Sequence[SampledPart], read: Callable[[SampledPart], Tensor]) -> list[Any]:
    """A value for each row, without the parts' padding."""
    return [x for part in parts for x in read(part).tolist()[: part.rows.stop - part.rows.start]]


def _kept_logprobs(step: SampledStep, kept: list[int]) -> Logprobs | None:
    reports = [(part.rows, part.logprobs) for part in step.parts if part.logprobs is not None]
    if not reports:
        return None
    width = max(report.token_ids.shape[1] for _, report in reports)
    whole = Logprobs.zeros(len(step.rows), width - 1)
    for rows, report in reports:
        whole.fill(rows, report)
    return Logprobs(whole.token_ids[kept], whole.scores[kept], whole.ranks[kept])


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

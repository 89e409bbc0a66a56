"""Finishes a step: from the model's hidden states to each request's new tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.plan import StepPlan
from backend_plugin.runner.recurrent import remember_states
from backend_plugin.runner.request import Work
from backend_plugin.runner.sampling.logprobs import Logprobs
from backend_plugin.runner.sampling.sampler import Row, Sampler

# Given this rank's choices, returns the first rank's. Ranks that shard a model must choose alike,
# and neither their clocks nor, on unlike CPUs, their rounding agree.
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


def finish_step(
    forward: ForwardPass,
    compute_logits: Callable[[Tensor], Tensor],
    sampler: Sampler,
    grammar_masks: Mapping[str, NDArray[np.int32]],
    agree: Agree = list,
) -> StepResult:
    """Sample, and append the tokens to their requests.

    `compute_logits` returns float32. A request's masks have a row for each token it may gain.
    """
    result = StepResult([[] for _ in forward.batch])
    ends = forward.plan.query_starts[1:].tolist()
    rows, hidden_rows = [], list[int]()
    for work, end in zip(forward.batch, ends, strict=True):
        request = work.request
        if collector := request.prompt_logprobs:
            hidden = forward.hidden[end - work.count : end]
            collector.add(request.computed, hidden, compute_logits, sampler.mode)
            if work.samples:
                result.prompt_logprobs[request.id] = collector.result
                request.prompt_logprobs = None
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
        tokens, logprobs = sampler.sample(compute_logits(hidden), rows)
        tokens = agree(tokens)
        kept = _accepted_rows(rows, tokens)
        outputs = dict(zip((work.request for work in forward.batch), result.token_ids, strict=True))
        for index in kept:
            outputs[rows[index].request].append(tokens[index])
            rows[index].request.token_ids.append(tokens[index])
        if logprobs is not None:
            result.logprobs = Logprobs(
                logprobs.token_ids[kept], logprobs.scores[kept], logprobs.ranks[kept]
            )
    remember_states(forward.batch, forward.plan)
    return result


def _accepted_rows(rows: Sequence[Row], tokens: Sequence[int]) -> list[int]:
    """The rows whose assumed drafts are all what was sampled before them.

    Every token is sampled just as it would be without drafts, so speculation changes nothing,
    even for a seeded request. A draft passes with the probability that the target gives it,
    which is the most that any lossless rule allows a deterministic drafter.
    """
    return [
        index
        for index, row in enumerate(rows)
        if list(row.assumed) == tokens[index - len(row.assumed) : index]
    ]

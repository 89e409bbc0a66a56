"""Finishes a step: from the model's hidden states to each request's new tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.plan import StepPlan
from backend_plugin.runner.request import Work
from backend_plugin.runner.sampling.logprobs import Logprobs
from backend_plugin.runner.sampling.sampler import Row, Sampler


@dataclass(frozen=True)
class ForwardPass:
    batch: Sequence[Work]
    plan: StepPlan
    hidden: Tensor  # [tokens, hidden size]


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
) -> StepResult:
    """Sample, and append the tokens to their requests. `compute_logits` returns float32."""
    result = StepResult([[] for _ in forward.batch])
    starts = forward.plan.query_starts.tolist()
    rows, owners = [], []
    for index, work in enumerate(forward.batch):
        request = work.request
        if collector := request.prompt_logprobs:
            hidden = forward.hidden[starts[index] : starts[index + 1]]
            collector.add(request.computed, hidden, compute_logits, sampler.mode)
            if work.samples:
                result.prompt_logprobs[request.id] = collector.result
                request.prompt_logprobs = None
        if work.samples:
            rows.append(Row(request, grammar_mask=grammar_masks.get(request.id)))
            owners.append(index)
    if rows:
        hidden = forward.hidden
        if len(rows) < len(hidden):
            hidden = hidden[[starts[index + 1] - 1 for index in owners]]
        tokens, result.logprobs = sampler.sample(compute_logits(hidden), rows)
        for index, row, token in zip(owners, rows, tokens, strict=True):
            result.token_ids[index].append(token)
            row.request.token_ids.append(token)
    return result

"""Drafts with a network: a small model, or a head that reads the target's hidden states.

At position p, a head (EAGLE or MTP) takes the target's features at p and token p + 1, and predicts
token p + 2. A head may have several modules. Each further module takes the previous one's output
and the next token, and so predicts one token further ahead.

The network has a KV cache of its own, so it must compute every position that the target has. While
a request is not drafting, those positions wait in a backlog, and are later computed in one pass.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from backend_plugin.core.plan import GroupLayout, Phase, StepPlan
from backend_plugin.runner.batch import Span, plan_spans
from backend_plugin.runner.padding import join
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.logit_parts import LOGIT_ROWS_AT_ONCE
from backend_plugin.runner.step import ForwardPass, StepResult

# A backlog is computed when it fills a block, but a block can hold thousands of tokens. This limit
# bounds the target's hidden states that are kept for a head meanwhile.
LONGEST_BACKLOG = 64


class DraftNetwork(Protocol):
    is_head: bool
    modules: int
    max_length: int

    def absorb(self, features: Tensor) -> Tensor:
        """Turns the target's features into the hidden states that the first module takes."""

    def run(self, plan: StepPlan, hidden: Tensor | None, module: int) -> tuple[Tensor, Tensor]:
        """Runs one module. Returns each token's input for `predict`, and for the next pass."""

    def predict(self, hidden: Tensor, module: int) -> list[int]:
        """Returns each row's likeliest token."""


@dataclass
class _Backlog:
    """The positions that the target has computed and the draft network has not."""

    start: int
    end: int
    features: list[Tensor] = field(default_factory=list)


@dataclass
class _Job:
    request: Request
    backlog: _Backlog
    count: int
    drafts: list[int]


class NetworkProposer:
    def __init__(
        self,
        network: DraftNetwork,
        groups: Mapping[int, GroupLayout],
        most_tokens: int = sys.maxsize,
    ) -> None:
        """A pass stays within `most_tokens`, unless one request's backlog alone is longer."""
        self._network, self._groups, self._most_tokens = network, groups, most_tokens
        self._backlogs: WeakKeyDictionary[Request, _Backlog] = WeakKeyDictionary()

    def propose(
        self, forward: ForwardPass, result: StepResult, counts: Sequence[int]
    ) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in forward.batch]
        jobs, first_rows = [], forward.plan.query_starts.tolist()
        for index, work in enumerate(forward.batch):
            rows = forward.features[first_rows[index] :][
                : work.valid_count(result.token_ids[index])
            ]
            if job := self._enqueue(work, rows, counts[index], drafts[index]):
                jobs.append(job)
        if jobs:
            self._extend(jobs, join([self._catch_up(some) for some in self._passes(jobs)]))
        return drafts

    def _passes(self, jobs: list[_Job]) -> Iterator[list[_Job]]:
        """Divides the jobs among forward passes.

        When many requests resume drafting at once, their backlogs together can hold far more
        tokens than the largest step that memory was set aside for.
        """
        first = tokens = 0
        for index, job in enumerate(jobs):
            length = job.backlog.end - job.backlog.start
            if index > first and tokens + length > self._most_tokens:
                yield jobs[first:index]
                first, tokens = index, 0
            tokens += length
        yield jobs[first:]

    def _predict(self, hidden: Tensor, module: int) -> list[int]:
        parts = hidden.split(LOGIT_ROWS_AT_ONCE)
        return [token for part in parts for token in self._network.predict(part, module)]

    def _enqueue(self, work: Work, features: Tensor, count: int, drafts: list[int]) -> _Job | None:
        """Adds a step to the request's backlog. Returns a job if the backlog must run now."""
        request, network = work.request, self._network
        start, end = request.computed, request.computed + len(features)
        held = (len(request.block_ids[i]) * group.block_size for i, group in self._groups.items())
        limit = min(network.max_length, *held)
        if start >= limit:
            return None
        backlog = self._backlogs.get(request)
        if backlog is None or backlog.end != start:
            backlog = self._backlogs[request] = _Backlog(start, start)
        backlog.end = min(end, limit)
        if network.is_head:
            backlog.features.append(features[: backlog.end - start].clone())
        count = max(0, min(count, limit - end + network.is_head))

        # The backlog cannot wait once it completes a block, because the prefix cache may then give
        # that block to other requests, and a sliding window may free it.
        sizes = (group.block_size for group in self._groups.values())
        leaves_block = any(backlog.start // size != end // size for size in sizes)
        is_due = leaves_block or end >= limit or end - backlog.start >= LONGEST_BACKLOG
        if count or is_due or work.phase in (Phase.PREFILL, Phase.CHUNK):
            return _Job(request, backlog, count, drafts)
        return None

    def _catch_up(self, jobs: list[_Job]) -> Tensor:
        """Runs every module over the backlogs, which gives one draft for each module.

        Returns the hidden state of each job's last token.
        """
        network, hidden = self._network, None
        if network.is_head:
            hidden = network.absorb(torch.cat([x for job in jobs for x in job.backlog.features]))
        for module in range(network.modules):
            plan = plan_spans([self._backlog_span(job, module) for job in jobs], self._groups)
            to_predict, hidden = network.run(plan, hidden, module)
            last_rows = (plan.query_starts[1:] - 1).tolist()
            if wanted := [index for index, job in enumerate(jobs) if job.count > module]:
                tokens = self._predict(to_predict[[last_rows[index] for index in wanted]], module)
                for index, token in zip(wanted, tokens, strict=True):
                    jobs[index].drafts.append(token)

        for job in jobs:
            # At the last positions, the later modules have read drafts that may yet be rejected.
            # Those positions stay in the backlog, to be computed again with the real tokens.
            backlog = job.backlog
            again = min(network.modules - 1, backlog.end - backlog.start)
            backlog.start = backlog.end - again
            backlog.features = [torch.cat(backlog.features)[-again:].clone()] if again else []
        assert hidden is not None
        return hidden[last_rows]

    def _backlog_span(self, job: _Job, module: int) -> Span:
        start, end = job.backlog.start, job.backlog.end
        if self._network.is_head:
            shift = module + 1
            tokens = job.request.token_ids[start : end + shift] + job.drafts + [0] * shift
            tokens = tokens[shift : shift + end - start]
        else:
            tokens = job.request.token_ids[start : end + bool(job.count)]
        return Span(tokens, start, Phase.CHUNK if start else Phase.PREFILL, job.request.block_ids)

    def _extend(self, jobs: list[_Job], hidden: Tensor) -> None:
        """Adds drafts until each job has its count, feeding each draft back to the network."""
        network = self._network
        while going := [index for index, job in enumerate(jobs) if len(job.drafts) < job.count]:
            jobs = [jobs[index] for index in going]
            spans = [
                Span(
                    job.drafts[-1:],
                    job.backlog.end + len(job.drafts) - network.is_head,
                    Phase.DECODE,
                    job.request.block_ids,
                )
                for job in jobs
            ]
            carried = hidden[going] if network.is_head else None
            to_predict, hidden = network.run(plan_spans(spans, self._groups), carried, 0)
            for job, token in zip(jobs, self._predict(to_predict, 0), strict=True):
                job.drafts.append(token)

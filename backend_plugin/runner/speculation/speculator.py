"""Asks a proposer for drafts, as many as the policy expects to save time."""

import time

from backend_plugin.runner.speculation.policy import DraftPolicy
from backend_plugin.runner.speculation.proposer import Proposer
from backend_plugin.runner.step import Agree, ForwardPass, StepResult


class Speculator:
    def __init__(self, proposer: Proposer, max_length: int, adaptive: bool, agree: Agree) -> None:
        self.proposer = proposer
        self._max_length, self._agree = max_length, agree
        self._policy = DraftPolicy() if adaptive else None
        self._drafting_seconds = 0.0

    def draft(
        self, forward: ForwardPass, result: StepResult, most: int, step_seconds: float
    ) -> dict[str, list[int]]:
        """The next step's drafts, for each request that gained a token."""
        going = [
            work.request
            for work, tokens in zip(forward.batch, result.token_ids, strict=True)
            if tokens
        ]
        wanted = [most] * len(going)
        if self._policy:
            seconds = step_seconds + self._drafting_seconds
            self._policy.record(forward.batch, result.token_ids, seconds)
            wanted = self._agree(self._policy.choose(going, most))
        counts = {}
        for request, count in zip(going, wanted, strict=True):
            # The step yields one token more than it has drafts.
            end = min(self._max_length, request.prompt_len + request.sampling.max_tokens)
            counts[request.id] = max(0, min(count, end - len(request.token_ids) - 1))

        start = time.perf_counter()
        ids = [work.request.id for work in forward.batch]
        drafts = self.proposer.propose(forward, result, [counts.get(id_, 0) for id_ in ids])
        self._drafting_seconds = time.perf_counter() - start
        return {id_: tokens for id_, tokens in zip(ids, drafts, strict=True) if id_ in counts}

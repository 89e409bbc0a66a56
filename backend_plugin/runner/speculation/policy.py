"""Chooses how many tokens to draft, from each request's acceptance rate and the cost of a draft.

The cost is measured, by comparing steps that have drafts with plain steps, which have none. Timing
only ever changes the number of drafts, and no answer depends on that number.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from backend_plugin.core.plan import Phase
from backend_plugin.runner.request import Request, Work

_MEMORY = 0.9  # the weight that a running average keeps at each update
_PRIOR_DRAFTS = 4.0  # a new request starts as if it had had this many drafts at the overall rate
_PROBE_BUDGET = 0.015  # the share of time spent on probes, which check if drafts have begun to help
_STEPS_PER_BASELINE = 48  # after this many steps with drafts, a plain step is timed again
_FAR_QUICKER = 0.7  # a plain step below this share of the average replaces the average
_MARGIN = 1.03  # the smallest predicted speed-up that is worth drafting for


@dataclass
class _Acceptance:
    accepted: float = 0.0
    judged: float = 0.0  # drafts after a rejected one are not judged
    idle_steps: int = 0  # consecutive steps without drafts
    busy_steps: int = 0  # consecutive steps with drafts

    def add(self, accepted: int, drafted: int, memory: float) -> None:
        self.accepted = self.accepted * memory + accepted
        self.judged = self.judged * memory + min(accepted + 1, drafted)
        self.idle_steps, self.busy_steps = 0, self.busy_steps + 1


@dataclass
class _Cost:
    """The measured cost of steps, for batch sizes between two powers of two."""

    plain_seconds: float | None = None
    per_draft: float = 0.2  # what one more draft per request adds, as a share of a plain step
    steps_since_plain: int = 0


class DraftPolicy:
    def __init__(self) -> None:
        self._overall = _Acceptance(accepted=1.4, judged=2.0)
        self._requests: WeakKeyDictionary[Request, _Acceptance] = WeakKeyDictionary()
        self._costs: defaultdict[int, _Cost] = defaultdict(_Cost)

    def record(
        self, batch: Sequence[Work], new_tokens: Sequence[Sequence[int]], seconds: float
    ) -> None:
        """Learns from a finished step. `seconds` includes the time taken to propose its drafts."""
        for work, tokens in zip(batch, new_tokens, strict=True):
            own = self._acceptance(work.request)
            if work.drafts:
                own.add(len(tokens) - 1, len(work.drafts), _MEMORY)
                self._overall.add(len(tokens) - 1, len(work.drafts), 0.98)
            else:
                own.idle_steps, own.busy_steps = own.idle_steps + 1, 0
        if any(work.phase in (Phase.PREFILL, Phase.CHUNK) for work in batch):
            return
        cost = self._cost(len(batch))
        drafts = sum(len(work.drafts) for work in batch) / len(batch)
        if not drafts:
            # Steps with drafts are averaged, so plain steps must be too. If we kept the quickest
            # plain step instead, ordinary timing noise would look like a cost of drafting. The one
            # exception is a far quicker step, which shows that the first one included a warm-up.
            known = cost.plain_seconds or seconds
            mean = _blend(known, min(seconds, 2 * known))
            cost.plain_seconds = seconds if seconds < _FAR_QUICKER * known else mean
            cost.steps_since_plain = 0
        elif cost.plain_seconds and not self._caught_up(batch):
            measured = (seconds / cost.plain_seconds - 1) / drafts
            # The cost of a few drafts in a large batch is mostly noise, so it gets less weight.
            step = min(max(measured, 0.01), 4 * cost.per_draft + 0.5) - cost.per_draft
            cost.per_draft += step * min(drafts, 1.0) * 2 * (1 - _MEMORY)
            cost.steps_since_plain += 1

    def choose(self, requests: Sequence[Request], most: int) -> list[int]:
        cost = self._cost(len(requests))
        if cost.plain_seconds is None or cost.steps_since_plain >= _STEPS_PER_BASELINE:
            return [0] * len(requests)  # a plain step, to compare the others with
        return [self._count(self._acceptance(one), cost.per_draft, most) for one in requests]

    def _count(self, own: _Acceptance, per_draft: float, most: int) -> int:
        prior = self._overall.accepted / self._overall.judged
        chance = (own.accepted + prior * _PRIOR_DRAFTS) / (own.judged + _PRIOR_DRAFTS)
        best, best_speed, tokens = 0, _MARGIN, 1.0
        for count in range(1, most + 1):
            tokens += chance**count
            if (speed := tokens / (1 + count * per_draft)) > best_speed:
                best, best_speed = count, speed
        # A probe drafts for two steps. In the first, the drafter also works off its backlog, so
        # only the second shows what a draft costs.
        probes = own.busy_steps == 1 or own.idle_steps * _PROBE_BUDGET >= 2 * per_draft
        return best or min(most, int(probes))

    def _caught_up(self, batch: Sequence[Work]) -> bool:
        """Whether the drafter has just read a prompt or a backlog for most of these requests.

        That work happens once. If it counted as the cost of drafting, a drafter that had paused
        would look too slow ever to resume.
        """
        runs = [self._acceptance(work.request).busy_steps for work in batch if work.drafts]
        return 2 * runs.count(1) > len(runs)

    def _acceptance(self, request: Request) -> _Acceptance:
        return self._requests.setdefault(request, _Acceptance())

    def _cost(self, requests: int) -> _Cost:
        return self._costs[requests.bit_length()]


def _blend(average: float, value: float) -> float:
    return average * _MEMORY + value * (1 - _MEMORY)

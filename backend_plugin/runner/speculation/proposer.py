"""The interface that every speculation method has."""

from collections.abc import Sequence
from typing import Protocol

from backend_plugin.runner.step import ForwardPass, StepResult


class Proposer(Protocol):
    def propose(
        self, forward: ForwardPass, result: StepResult, counts: Sequence[int]
    ) -> list[list[int]]:
        """Up to `counts` drafts for each request of a finished step.

        It is called after every step, even with all counts zero, so that it can keep a cache.
        """

"""The interface between the model runner and what a model is served for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeAlias

from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.runner.request import Request
from backend_plugin.runner.step import ForwardPass

StepOutput: TypeAlias = ModelRunnerOutput | AsyncModelRunnerOutput


@dataclass(frozen=True)
class ComputedStep:
    """A step whose forward pass has run, and that its task has yet to finish."""

    scheduled: SchedulerOutput
    forward: ForwardPass
    failures: Mapping[str, str]  # as in `PassInputs`
    started: float  # by `time.perf_counter`


class Task(Protocol):
    # True if vLLM computes grammar masks during the forward pass, and then asks for the result in
    # a second call. Otherwise the result is returned at once.
    waits_for_grammar: ClassVar[bool]
    # False if the task can serve a model that has no layer with a cache, such as an encoder.
    needs_cache: ClassVar[bool]

    @property
    def names(self) -> tuple[str, ...]:
        """vLLM's names for it, which select the server's routes."""

    def start(self, cache: KVCache) -> None:
        """Called once, when the KV cache exists and before the first forward pass."""

    def admit(self, new: NewRequestData) -> Request:
        """Returns the worker's record of a request that the scheduler has just sent."""

    def finish(self, step: ComputedStep, grammar: GrammarOutput | None) -> StepOutput:
        """Turns the hidden states into the scheduler's answer. It is called on every rank."""

    def finish_trial(self, forward: ForwardPass) -> None:
        """Finishes the pass of a warm-up or a readiness probe. Raises if the model is broken."""

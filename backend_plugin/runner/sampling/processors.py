"""Runs custom logits processors on one request's logits, and keeps their errors to that request."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from backend_plugin.core.log import logger

_LONGEST_ERROR = 400  # an exception may quote a whole tensor


class BoundProcessor(Protocol):
    """A processor that has been told of one request."""

    def apply(self, logits: Tensor, token_ids: list[int], drafts: Sequence[int]) -> Tensor:
        """Row i of `logits` is for the token after `token_ids` and the first i of `drafts`."""

    def release(self) -> None:
        """The request has finished, or has been preempted."""


# Takes the request's tokens so far. Returns None if the processor leaves this request alone.
Bind = Callable[[list[int]], BoundProcessor | None]


class RequestProcessors:
    """A processor sees one request's rows at a time, so the batch cannot change its result."""

    def __init__(self, binders: Sequence[tuple[str, Bind]]) -> None:
        """`binders` are in the order of application, each with its processor's name."""
        self._binders = binders
        self._bound: list[tuple[str, BoundProcessor]] | None = None
        # Why a row of the last call has no usable logits, by its index. Such a row fails the
        # request only if the drafts before it are accepted.
        self.failures: dict[int, str] = {}

    @property
    def declined(self) -> bool:
        """Whether every processor has said that it leaves this request alone."""
        return self._bound == [] and not self.failures

    def apply(self, logits: Tensor, token_ids: list[int], drafts: Sequence[int]) -> None:
        """Changes `logits` in place. Its rows are as in `BoundProcessor.apply`."""
        self.failures = {}
        bound = self._bind(token_ids) if self._bound is None else self._bound
        for name, processor in bound:
            usable = min(self.failures, default=len(logits))
            self._run(name, processor, logits[:usable], token_ids, drafts)

    def release(self) -> None:
        """If the request runs again, the processors are told of it anew, as in vLLM."""
        bound, self._bound = self._bound or [], None
        for name, processor in bound:
            try:
                processor.release()
            except Exception:
                logger.exception("The logits processor %s failed as a request left it.", name)

    def _bind(self, token_ids: list[int]) -> list[tuple[str, BoundProcessor]]:
        self._bound = []
        for name, bind in self._binders:
            try:
                if (processor := bind(token_ids)) is not None:
                    self._bound.append((name, processor))
            except Exception as error:
                self._fail(0, name, error)
                break
        return self._bound

    def _run(
        self,
        name: str,
        processor: BoundProcessor,
        logits: Tensor,
        token_ids: list[int],
        drafts: Sequence[int],
    ) -> None:
        # A processor may raise over a draft that it would never have let the model choose. It then
        # gets fewer drafts, so that speculation fails no request that would otherwise succeed.
        for count in range(len(logits), 0, -1):
            rows = logits[:count]
            try:
                changed = processor.apply(rows.clone(), token_ids, drafts[: count - 1])
                _check(changed, rows)
                rows.copy_(changed)
                return
            except Exception as error:
                self._fail(count - 1, name, error)

    def _fail(self, row: int, name: str, error: Exception) -> None:
        problem = repr(error)[:_LONGEST_ERROR]
        self.failures[row] = f"The logits processor {name} failed on this request: {problem}"
        if row == 0:
            logger.error("The logits processor %s failed on a request.", name, exc_info=error)


def _check(changed: object, given: Tensor) -> None:
    if not isinstance(changed, Tensor) or changed.shape != given.shape:
        found = list(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
        raise ValueError(f"apply() returned {found}, not a tensor of shape {list(given.shape)}")
    # NaN that the model gave is reported as the model's fault.
    if changed.amax().isnan() and not given.amax().isnan():
        raise ValueError("apply() returned NaN")

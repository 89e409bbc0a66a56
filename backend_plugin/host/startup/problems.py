"""Gathers what is wrong with a configuration, so that one message can list it all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from backend_plugin.core.errors import PluginError, UnsupportedError

_gathered: ContextVar[list[PluginError] | None] = ContextVar("problems", default=None)


@contextmanager
def gathering_problems() -> Iterator[None]:
    """Within it, `report` only takes note. Everything noted is raised at the end, as one error."""
    if _gathered.get() is not None:
        yield
        return
    problems: list[PluginError] = []
    token = _gathered.set(problems)
    try:
        yield
    except PluginError as error:
        problems.append(error)
    except Exception:
        # vLLM may fail on a setting that we have already refused, and our message says more.
        if not problems:
            raise
    finally:
        _gathered.reset(token)
    _raise_together(problems)


def report(problems: Iterable[PluginError]) -> None:
    """Raise the problems now or, within `gathering_problems`, note them for its end."""
    if (gathered := _gathered.get()) is None:
        _raise_together(list(problems))
    else:
        gathered.extend(problems)


def report_unsupported(problems: Iterable[tuple[str, str]]) -> None:
    """Report pairs of what is not supported and what the user can do about it."""
    report(UnsupportedError(subject, way_out) for subject, way_out in problems)


@contextmanager
def reporting() -> Iterator[None]:
    """Pass a PluginError from the block to `report`, so that later checks can still run."""
    try:
        yield
    except PluginError as error:
        report([error])


def _raise_together(problems: list[PluginError]) -> None:
    distinct = list({str(problem): problem for problem in problems}.values())
    if len(distinct) == 1:
        raise distinct[0]
    if distinct:
        lines = "".join(f"\n  - {problem}" for problem in distinct)
        raise UnsupportedError(f"vllm-backend-plugin found {len(distinct)} problems:{lines}")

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
        # After a problem, vLLM may stumble over the same setting, in words that help less.
        if not problems:
            raise
    finally:
        _gathered.reset(token)
    _raise_together(problems)


def report(problems: Iterable[PluginError]) -> None:
    """Raises them, unless problems are being gathered."""
    if (gathered := _gathered.get()) is None:
        _raise_together(list(problems))
    else:
        gathered.extend(problems)


def report_unsupported(problems: Iterable[tuple[str, str]]) -> None:
    """Each is a subject and a way out."""
    report(UnsupportedError(subject, way_out) for subject, way_out in problems)


@contextmanager
def reporting() -> Iterator[None]:
    """For a check that raises its problem."""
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

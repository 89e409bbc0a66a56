"""Runs a check in a process of its own, so that it has a report even if that process dies.

A vendor's library can abort while torch imports it, and a kernel can crash.
"""

import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import logger
from backend_plugin.settings import Variables

_LAST_LINES = 5


@dataclass
class Report:
    """What every check reports. A subclass's fields, too, hold only what JSON can."""

    versions: dict[str, str | None] = field(default_factory=dict)
    device: dict[str, str | int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


AnyReport = TypeVar("AnyReport", bound=Report)
# A check fills in the report. Before each stage it yields a name, such as "importing torch".
Check = Callable[[AnyReport], Iterator[str]]


def run_isolated(check: Check[AnyReport], report: AnyReport) -> tuple[AnyReport, str | None]:
    """Returns the report as far as it got, and the stage that failed, or None if none did."""
    state: dict[str, Any] = {"report": vars(report), "stage": "starting", "end": None}
    states = _states(check, report)
    # If torch is already loaded, its import can no longer crash, and its threads make a fork
    # unsafe. The check then runs in this process.
    source = states if sys.modules.get("torch") else _from_child(states)
    with _held_output() as (log, terminal):
        try:
            with closing(source):
                for text in source:
                    state = json.loads(text)
                    _show_progress(terminal, state["stage"])
        except (ChildProcessError, KeyboardInterrupt) as error:
            cause = f"{error}{_last_words(log)}" if error.args else "it was interrupted."
            state["report"]["problems"].append(f"While {state['stage']}, {cause}")
        finally:
            _show_progress(terminal, "")
    stopped_in = None if state["end"] == "finished" else state["stage"]
    return type(report)(**_hide_token(state["report"])), stopped_in


def _states(check: Check[AnyReport], report: AnyReport) -> Generator[str, None, None]:
    """Run the check, and yield its state before each stage and at the end.

    The states are JSON, because unpickling a vendor's object would import torch into the parent.
    """

    def keep_warning(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.getMessage() not in report.warnings:
            report.warnings.append(record.getMessage())
        return False

    def state(end: str | None = None) -> str:
        return json.dumps({"report": vars(report), "stage": stage, "end": end}, default=str)

    stage, end = "starting", "failed"
    logger.setLevel(logging.WARNING)
    logger.addFilter(keep_warning)
    try:
        for stage in check(report):  # noqa: B007  (`state` reads it)
            yield state()
        end = "finished"
    except PluginError as error:
        report.problems.append(str(error))
    except (Exception, SystemExit) as error:
        report.problems.append(f"While {stage}: {_with_causes(error)}")
    finally:
        logger.removeFilter(keep_warning)
    yield state(end)


def _with_causes(error: BaseException) -> str:
    """Include the causes, because torch hides the vendor's error that names a missing library."""
    cause = f" Caused by {_with_causes(error.__cause__)}" if error.__cause__ else ""
    return f"{type(error).__name__}: {str(error).rstrip('.')}.{cause}"


def _from_child(states: Iterator[str]) -> Generator[str, None, None]:
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def send() -> None:
        receiver.close()
        for state in states:
            sender.send(state)
        sender.send(None)

    child = multiprocessing.get_context("fork").Process(target=send)
    child.start()
    sender.close()
    try:
        # The pipe alone cannot tell of a death: processes that the child forked keep it open.
        while child.is_alive() or receiver.poll():
            if receiver.poll(0.1):
                if (state := receiver.recv()) is None:
                    return
                yield state
    except EOFError:
        pass
    finally:
        child.join(timeout=5)
        child.kill()
        child.join()
    status = child.exitcode or 0
    how = f"died: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
    raise ChildProcessError(f"the process {how}.")


@contextmanager
def _held_output() -> Iterator[tuple[IO[bytes], int]]:
    """Hold back what libraries print, which would corrupt the report and may show the token.

    Yields the file that holds their output until the end, and the real standard error.
    """

    def flush() -> None:
        sys.stdout.flush()
        sys.stderr.flush()

    flush()
    saved = {number: os.dup(number) for number in (1, 2)}
    with tempfile.TemporaryFile("a+b", buffering=0) as log:
        for number in saved:
            os.dup2(log.fileno(), number)
        try:
            yield log, saved[2]
        finally:
            flush()
            for number, original in saved.items():
                os.dup2(original, number)
                os.close(original)
            sys.stderr.write(_hide_token(_text_of(log)))


def _text_of(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace")


def _last_words(log: IO[bytes]) -> str:
    lines = _text_of(log).strip().splitlines()[-_LAST_LINES:]
    return "\n    ".join([" It last wrote:", *lines]) if lines else ""


def _show_progress(terminal: int, stage: str) -> None:
    if os.isatty(terminal):
        width = os.get_terminal_size(terminal).columns or 80
        os.write(terminal, f"\r\x1b[K{stage[: width - 1]}".encode())


def _hide_token(value: Any) -> Any:
    """Reports are pasted in public, and a library's error may quote the environment."""
    if isinstance(value, dict):
        return {key: _hide_token(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_hide_token, value))
    if isinstance(value, str) and (token := Variables.read().transfer_token):
        return value.replace(token, "[hidden]").replace(repr(token)[1:-1], "[hidden]")
    return value

"""Gives every request an error when the server stops before it could give an answer."""

from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING
from weakref import WeakSet

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core_client import AsyncMPClient
    from vllm.v1.engine.output_processor import OutputProcessor

_SHUTDOWN = "vllm.v1.engine.async_llm:AsyncLLM.shutdown"
# The output processor of each engine whose shutdown has begun.
_STOPPING: WeakSet["OutputProcessor"] = WeakSet()


def _shutting_down() -> Exception:
    from vllm.exceptions import GracefulHTTPError

    error: Exception = GracefulHTTPError(
        "The server is shutting down. Send the request to another one.",
        HTTPStatus.SERVICE_UNAVAILABLE,
    )
    return error


def _end_requests_afterwards(shutdown: Callable[..., None]) -> Callable[..., None]:
    def shut_down_and_end_requests(self: "AsyncLLM", timeout: float | None = None) -> None:
        # The destructor also calls this, on an engine that may never have started.
        handler = getattr(self, "output_handler", None)
        # Without a running handler, the engine has died and its requests have their error.
        if handler is None or handler.done():
            shutdown(self, timeout)
            return
        _STOPPING.add(self.output_processor)
        try:
            shutdown(self, timeout)  # this lets running requests go on for `timeout` seconds
        finally:
            with suppress(RuntimeError):  # nobody waits on a loop that has closed
                handler.get_loop().call_soon_threadsafe(
                    _end_waits, self.output_processor, self.engine_core
                )

    return shut_down_and_end_requests


def _end_waits(output_processor: "OutputProcessor", engine_client: "AsyncMPClient") -> None:
    output_processor.propagate_error(_shutting_down())
    # Routes such as /reset_prefix_cache wait for the engine here.
    for call in engine_client.utility_results.values():
        if not call.done():
            call.set_exception(_shutting_down())


def _blame_the_shutdown(propagate: Callable[..., None]) -> Callable[..., None]:
    """vLLM's handler may notice the engine's end first, and would report it as a crash."""

    def propagate_true_cause(self: "OutputProcessor", e: Exception) -> None:
        propagate(self, _shutting_down() if self in _STOPPING else e)

    return propagate_true_cause


def _report_aborts_as_errors(process: Callable[..., object]) -> Callable[..., object]:
    """The engine may abort its requests before it is killed. They would end with status 200."""

    def process_after_failing_aborted(
        self: "OutputProcessor",
        engine_core_outputs: list["EngineCoreOutput"],
        *arguments: object,
        **keywords: object,
    ) -> object:
        if self in _STOPPING:
            _fail_aborted(self, engine_core_outputs)
        return process(self, engine_core_outputs, *arguments, **keywords)

    return process_after_failing_aborted


def _fail_aborted(output_processor: "OutputProcessor", outputs: list["EngineCoreOutput"]) -> None:
    from vllm.v1.engine import FinishReason

    for output in outputs:
        state = output_processor.request_states.get(output.request_id)
        if output.finish_reason == FinishReason.ABORT and state and state.queue:
            state.queue.put(_shutting_down())  # a queue that holds an error ignores later outputs


def _refuse_while_draining(add: Callable[..., None]) -> Callable[..., None]:
    """A draining engine would answer a new request with status 200 and no text."""

    def add_unless_stopping(
        self: "OutputProcessor", *arguments: object, **keywords: object
    ) -> None:
        if self in _STOPPING:
            raise _shutting_down()
        add(self, *arguments, **keywords)

    return add_unless_stopping


PATCH = Patch(
    name="shutdown_ends_requests",
    reason=(
        "On SIGTERM, vLLM kills the engine and cancels the task that would tell its requests. "
        "They wait for ever, and the HTTP server waits for them before it exits."
    ),
    remove_when="vLLM's shutdown ends its running requests and refuses new ones.",
    upstream="https://github.com/vllm-project/vllm/pull/36964",
    gate=symbol_exists(_SHUTDOWN),
    replacements=(
        Replacement(_SHUTDOWN, ("self", "timeout"), _end_requests_afterwards),
        Replacement(
            "vllm.v1.engine.output_processor:OutputProcessor.propagate_error",
            ("self", "e"),
            _blame_the_shutdown,
        ),
        Replacement(
            "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
            ("self", "engine_core_outputs", "*"),
            _report_aborts_as_errors,
        ),
        Replacement(
            "vllm.v1.engine.output_processor:OutputProcessor.add_request",
            ("self", "request", "prompt", "parent_req", "request_index", "queue"),
            _refuse_while_draining,
        ),
    ),
)

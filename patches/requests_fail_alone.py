"""Ends the requests that a worker could not serve, each with an error of its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.compat.probes import has_symbol
from backend_plugin.core.errors import ServerFault
from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

_TARGET = "vllm.v1.core.sched.scheduler:Scheduler.update_from_output"


def _end_failed_requests(
    update: Callable[..., "dict[int, EngineCoreOutputs]"],
) -> Callable[..., "dict[int, EngineCoreOutputs]"]:
    def update_with_failures(
        self: "Scheduler",
        scheduler_output: "SchedulerOutput",
        model_runner_output: "ModelRunnerOutput",
    ) -> "dict[int, EngineCoreOutputs]":
        if not (failures := getattr(model_runner_output, "failures", None)):
            return update(self, scheduler_output, model_runner_output)

        from vllm.v1.engine import EngineCoreOutputs
        from vllm.v1.request import RequestStatus

        # These end first, so that the scheduler drops the tokens that were sampled for them.
        ended = self.finish_requests(list(failures), RequestStatus.FINISHED_ERROR)
        outputs = update(self, scheduler_output, model_runner_output)
        for request in ended:
            to_client = outputs.setdefault(request.client_index, EngineCoreOutputs())
            to_client.outputs.append(_error_output(request, failures[request.request_id]))
        return outputs

    return update_with_failures


def _error_output(request: "Request", reason: str) -> "EngineCoreOutput":
    """The last output of a request that has failed.

    `LLM` shows the reason as `stop_reason`. From vLLM 0.33, a server sends it with HTTP 400, unless
    the fault is the server's own.
    """
    from vllm.v1.engine import EngineCoreOutput

    by_release = {}
    if has_symbol("vllm.v1.engine:EngineCoreOutput.error") and not isinstance(reason, ServerFault):
        from vllm.outputs import RequestError

        by_release["error"] = RequestError(code="validation_error", message=reason)
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        finish_reason=request.get_finished_reason(),
        stop_reason=str(reason),
        events=request.take_events(),
        trace_headers=request.trace_headers,
        **by_release,
    )


PATCH = Patch(
    name="requests_fail_alone",
    reason=(
        "A worker cannot tell the scheduler that one request has failed. It can only raise, which "
        "ends the engine and every request in it."
    ),
    remove_when="ModelRunnerOutput can report an error for a single request.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/core/sched/scheduler.py",
    gate=symbol_exists(_TARGET),
    replacements=(
        Replacement(
            _TARGET, ("self", "scheduler_output", "model_runner_output"), _end_failed_requests
        ),
    ),
)

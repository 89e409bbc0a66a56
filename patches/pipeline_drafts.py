"""Under pipeline parallelism, hands a step's drafts to the scheduler together with its tokens."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

_COLLECT = "vllm.v1.engine.core:EngineCore.post_step"


def _leave_drafts(collect: Callable[..., None]) -> Callable[..., None]:
    """In a pipeline, the engine must not ask the workers for drafts.

    They arrive with the step's output. Asking would also leave the other stages idle while the
    engine waits for the last.
    """

    def collect_without_pipeline(self: "EngineCore", model_executed: bool) -> None:
        if self.vllm_config.parallel_config.pipeline_parallel_size == 1:
            collect(self, model_executed)

    return collect_without_pipeline


def _apply_drafts(
    update: Callable[..., "dict[int, EngineCoreOutputs]"],
) -> Callable[..., "dict[int, EngineCoreOutputs]"]:
    def update_with_drafts(
        self: "Scheduler",
        scheduler_output: "SchedulerOutput",
        model_runner_output: "ModelRunnerOutput",
    ) -> "dict[int, EngineCoreOutputs]":
        outputs = update(self, scheduler_output, model_runner_output)
        if drafts := getattr(model_runner_output, "drafts", None):
            from vllm.v1.outputs import DraftTokenIds

            kept = {
                id_: tokens for id_, tokens in drafts.items() if _goes_on(self.requests.get(id_))
            }
            self.update_draft_token_ids(DraftTokenIds(list(kept), list(kept.values())))
        return outputs

    return update_with_drafts


def _goes_on(request: "Request | None") -> bool:
    """False if the request has ended, or was preempted during its step, even if it has resumed."""
    from vllm.v1.request import RequestStatus

    if request is None:
        return False
    return request.status == RequestStatus.RUNNING and request.num_in_flight_tokens == 0


PATCH = Patch(
    name="pipeline_drafts",
    reason=(
        "With several steps in flight, the engine collects a step's drafts before it applies that "
        "step's output, and schedules them without the token that they follow."
    ),
    remove_when="the engine applies a step's drafts together with that step's output.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/engine/core.py",
    gate=symbol_exists(_COLLECT),
    replacements=(
        Replacement(_COLLECT, ("self", "model_executed"), _leave_drafts),
        Replacement(
            "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
            ("self", "scheduler_output", "model_runner_output"),
            _apply_drafts,
        ),
    ),
)

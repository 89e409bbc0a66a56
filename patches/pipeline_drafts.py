"""Under pipeline parallelism, hands a step's drafts to the scheduler together with its tokens."""

from collections.abc import Callable
from typing import Any

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

_COLLECT = "vllm.v1.engine.core:EngineCore.post_step"


def _leave_drafts(collect: Callable[..., None]) -> Callable[..., None]:
    """Asking for them would also wait for the last stage, and so leave the others idle."""

    def collect_without_pipeline(self: Any, model_executed: bool) -> None:
        if self.vllm_config.parallel_config.pipeline_parallel_size == 1:
            collect(self, model_executed)

    return collect_without_pipeline


def _apply_drafts(update: Callable[..., Any]) -> Callable[..., Any]:
    def update_with_drafts(self: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
        outputs = update(self, scheduler_output, model_runner_output)
        if drafts := getattr(model_runner_output, "drafts", None):
            from vllm.v1.outputs import DraftTokenIds

            kept = {
                id_: tokens for id_, tokens in drafts.items() if _goes_on(self.requests.get(id_))
            }
            self.update_draft_token_ids(DraftTokenIds(list(kept), list(kept.values())))
        return outputs

    return update_with_drafts


def _goes_on(request: Any) -> bool:
    """False for one that was preempted while its step was in the pipeline, even if it is back."""
    from vllm.v1.request import RequestStatus

    running = request is not None and request.status == RequestStatus.RUNNING
    return running and request.num_in_flight_tokens == 0


PATCH = Patch(
    name="pipeline_drafts",
    reason=(
        "With several steps in flight, the engine collects a step's drafts before it applies that "
        "step's output, and schedules them without the token that they follow."
    ),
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

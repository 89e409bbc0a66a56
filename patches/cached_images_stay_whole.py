"""Keeps the scheduler from ending a step inside an image that it need not encode."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from backend_plugin.compat.versions import VLLM
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


def _before_any_cut_item(schedule: Callable[..., Any]) -> Callable[..., Any]:
    def shorten_and_schedule(
        self: "Scheduler",
        request: "Request",
        num_computed_tokens: int,
        num_new_tokens: int,
        encoder_compute_budget: int,
        shift_computed_tokens: int = 0,
    ) -> Any:
        done, shift = num_computed_tokens, shift_computed_tokens
        if self.vllm_config.model_config.is_mm_prefix_lm:
            for item in reversed(request.mm_features):
                place = item.mm_position
                if place.offset < done + num_new_tokens < place.offset + place.length:
                    num_new_tokens = max(0, place.offset - shift - done)
        return schedule(self, request, done, num_new_tokens, encoder_compute_budget, shift)

    return shorten_and_schedule


PATCH = Patch(
    name="cached_images_stay_whole",
    reason=(
        "The scheduler ignores disable_chunked_mm_input for an image whose embeddings are cached, "
        "or in which a prefix hit ends. Its first tokens then could not see its last."
    ),
    remove_when="vLLM 0.34 is no longer supported.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/core/sched/scheduler.py",
    gate=VLLM.before("0.35"),
    replacements=(
        Replacement(
            "vllm.v1.core.sched.scheduler:Scheduler._try_schedule_encoder_inputs",
            (
                "self",
                "request",
                "num_computed_tokens",
                "num_new_tokens",
                "encoder_compute_budget",
                "shift_computed_tokens",
            ),
            _before_any_cut_item,
        ),
    ),
)

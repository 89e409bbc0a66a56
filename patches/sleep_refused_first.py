"""Refuses sleep before vLLM pauses the scheduler for it, or counts the cache as released."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement
from backend_plugin.host.refused_calls import sleep_refusal

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.abstract import Executor

_SLEEP = "vllm.v1.engine.core:EngineCore.sleep"


def _pause_only(sleep: Callable[..., object]) -> Callable[..., object]:
    def sleep_at_level_0(
        self: "EngineCore", level: int = 1, *others: object, **named: object
    ) -> object:
        if level > 0:
            raise sleep_refusal()
        return sleep(self, level, *others, **named)

    return sleep_at_level_0


def _refuse(_: Callable[..., None]) -> Callable[..., None]:
    def refuse(self: "Executor", tags: tuple[str, ...]) -> None:
        raise sleep_refusal()

    return refuse


PATCH = Patch(
    name="sleep_refused_first",
    reason=(
        "vLLM pauses its scheduler and then tells the workers to sleep. When they refuse, it stays "
        "paused and every later request hangs."
    ),
    remove_when="vLLM resumes its scheduler after a sleep that has failed.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/engine/core.py",
    gate=symbol_exists(_SLEEP),
    replacements=(
        Replacement(_SLEEP, ("self", "level", "*"), _pause_only),
        Replacement("vllm.v1.executor.abstract:Executor.discard", ("self", "tags"), _refuse),
    ),
)

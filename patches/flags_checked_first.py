"""Checks the user's flags before vLLM builds a config from them, and lists all problems at once."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

_TARGET = "vllm.engine.arg_utils:EngineArgs.create_engine_config"


def _check_first(create: Callable[..., "VllmConfig"]) -> Callable[..., "VllmConfig"]:
    def check_and_create(
        self: "EngineArgs", usage_context: "UsageContext | None" = None, headless: bool = False
    ) -> "VllmConfig":
        from backend_plugin.host.current import current_device
        from backend_plugin.host.sizing.threads import check_threads
        from backend_plugin.host.startup.flags import check_flags, check_fp8_flag
        from backend_plugin.host.startup.gguf_arguments import with_gguf_opened
        from backend_plugin.host.startup.modelslim_arguments import with_modelslim_found
        from backend_plugin.host.startup.problems import gathering_problems

        device = current_device()
        with gathering_problems():
            usable = check_fp8_flag(with_gguf_opened(check_flags(self, device)))
            usable = with_modelslim_found(usable, device)
            config = create(usable, usage_context, headless)
            check_threads(config, device)
            return config

    return check_and_create


PATCH = Patch(
    name="flags_checked_first",
    reason=(
        "A platform sees the config only after vLLM's model hooks have changed it, and after vLLM "
        "has stopped at the first flag that needs a GPU, or at a model that is a GGUF file."
    ),
    remove_when="a platform is shown the engine arguments before vLLM changes them.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/engine/arg_utils.py",
    gate=symbol_exists(_TARGET),
    replacements=(Replacement(_TARGET, ("self", "usage_context", "headless"), _check_first),),
)

"""Has `--dtype auto` run a float32 pooling model in bfloat16, where that is much the faster."""

from collections.abc import Callable
from typing import Any

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

_TARGET = "vllm.config.model:_resolve_auto_dtype"


def _preferring_bfloat16(resolve: Callable[..., Any]) -> Callable[..., Any]:
    def resolve_for_device(model_type: str, config_dtype: Any, *, is_pooling_model: bool) -> Any:
        from backend_plugin.host.current import current_device

        prefers_float16 = is_pooling_model and not current_device().capabilities.slow_float16
        return resolve(model_type, config_dtype, is_pooling_model=prefers_float16)

    return resolve_for_device


PATCH = Patch(
    name="pooling_in_bfloat16",
    reason=(
        "vLLM runs a float32 pooling model in float16. A CPU with bfloat16 dot products multiplies "
        "float16 at half the speed."
    ),
    remove_when="a platform can choose the default dtype of pooling models.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/config/model.py",
    gate=symbol_exists(_TARGET),
    replacements=(
        Replacement(
            _TARGET, ("model_type", "config_dtype", "is_pooling_model"), _preferring_bfloat16
        ),
    ),
)

"""Lets models whose experts have no gate, such as Nemotron-H, be built on our platforms."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

_CONFIG = "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig"


def _allow_ungated(check: Callable[["FusedMoEConfig"], None]) -> Callable[["FusedMoEConfig"], None]:
    def check_the_rest(self: "FusedMoEConfig") -> None:
        try:
            check(self)
        except NotImplementedError as refusal:
            # This refusal is the method's last statement, so catching it skips no other check.
            if not str(refusal).startswith("is_act_and_mul=False"):
                raise

    return check_the_rest


PATCH = Patch(
    name="ungated_experts",
    reason="vLLM allows experts without a gate only on its own GPU platforms. Our op runs them.",
    remove_when="a platform can declare that it runs experts without a gate.",
    upstream="https://github.com/vllm-project/vllm/tree/main/vllm/model_executor/layers/fused_moe",
    gate=symbol_exists(f"{_CONFIG}.is_act_and_mul"),
    replacements=(Replacement(f"{_CONFIG}.__post_init__", ("self",), _allow_ungated),),
)

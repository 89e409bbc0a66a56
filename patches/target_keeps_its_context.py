"""Stops vLLM from lowering the target's context length to the drafter's."""

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

_TARGET = "vllm.config.vllm:VllmConfig._limit_max_model_len_to_draft"

PATCH = Patch(
    name="target_keeps_its_context",
    reason=(
        "vLLM shortens the target's context to the drafter's. Our runner only stops drafting for "
        "a request that outgrows the drafter."
    ),
    remove_when="vLLM lets a runner keep the target's context length.",
    upstream="https://github.com/vllm-project/vllm/issues/48894",
    gate=symbol_exists(_TARGET),
    replacements=(Replacement(_TARGET, ("self",), lambda _: lambda self: None),),
)

"""Builds Llama from vLLM's own model class, and not through its Transformers backend."""

from dataclasses import replace
from typing import TYPE_CHECKING

from backend_plugin.compat.versions import VLLM
from backend_plugin.core.patch import EntryReplacement, Patch

if TYPE_CHECKING:
    from vllm.model_executor.models.registry import _LazyRegisteredModel


def _native_class(entry: "_LazyRegisteredModel") -> "_LazyRegisteredModel":
    # If another plugin has registered a class of its own, that class stays.
    if getattr(entry, "module_name", None) != "vllm.model_executor.models.transformers":
        return entry
    return replace(
        entry, module_name="vllm.model_executor.models.llama", class_name="LlamaForCausalLM"
    )


PATCH = Patch(
    name="native_llama",
    reason=(
        "vLLM sends Llama through its Transformers backend, which spends twice the time in Python "
        "and bypasses our RoPE op."
    ),
    remove_when="the Transformers backend uses vLLM's rotary embedding layer, and is as fast.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/models/registry.py"
    ),
    gate=VLLM.at_least("0.35"),
    entries=(
        EntryReplacement(
            "vllm.model_executor.models.registry:ModelRegistry.models",
            "LlamaForCausalLM",
            _native_class,
        ),
    ),
)

"""Builds Kimi Linear from the class that vLLM has for AMD's and Intel's GPUs.

host/layers/kimi.py rebinds the late target.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from backend_plugin.compat.versions import VLLM
from backend_plugin.core.patch import EntryReplacement, Patch

if TYPE_CHECKING:
    from vllm.model_executor.models.registry import _LazyRegisteredModel


def _portable_class(entry: "_LazyRegisteredModel") -> "_LazyRegisteredModel":
    # If another plugin has registered a class of its own, that class stays.
    if getattr(entry, "module_name", None) != "vllm.models.kimi_k3":
        return entry
    return replace(entry, module_name="vllm.models.kimi_k3.amd.linear")


PATCH = Patch(
    name="portable_kimi_linear",
    reason=(
        "vLLM gives every platform that it does not know the Kimi Linear class that calls CUDA "
        "kernels directly. Its other class is built from layers that a plugin can replace, but "
        "asks for the kind of AMD GPU once its experts have loaded."
    ),
    remove_when="vLLM gives out-of-tree platforms the portable class.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/models/kimi_k3/__init__.py",
    gate=VLLM.at_least("0.35"),
    entries=(
        EntryReplacement(
            "vllm.model_executor.models.registry:ModelRegistry.models",
            "KimiLinearForCausalLM",
            _portable_class,
        ),
    ),
    late_targets=("vllm.models.kimi_k3.amd.linear:KimiMoE.process_weights_after_loading",),
)

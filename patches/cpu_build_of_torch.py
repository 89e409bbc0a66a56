"""Lets vLLM load a model on a CPU build of torch. host/startup/cpu_torch.py does the rebinding."""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="cpu_build_of_torch",
    reason=(
        "vLLM empties the accelerator's cache of memory after loading a model. A torch that is "
        "built for no accelerator raises an error there, where the CUDA build does nothing."
    ),
    remove_when="vLLM asks whether there is an accelerator first.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/model_loader/"
        "base_loader.py"
    ),
    gate=ALWAYS,
    late_targets=("torch.accelerator:empty_cache", "torch.accelerator:empty_host_cache"),
)

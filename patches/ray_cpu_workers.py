"""Lets Ray start ranks that have no GPU. host/parallel/ray_executor.py rebinds the class."""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="ray_cpu_workers",
    reason=(
        "vLLM's Ray actor asks Ray for the ids of its accelerators, and CPUs have none. The "
        "executor names the actor's class in the middle of a method, so we rebind that name while "
        "the method runs."
    ),
    remove_when="a subclass of vLLM's Ray executor can choose the class of its actors.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/executor/ray_executor_v2.py"
    ),
    gate=ALWAYS,
    late_targets=("vllm.v1.executor.ray_executor_v2:RayWorkerProc",),
)

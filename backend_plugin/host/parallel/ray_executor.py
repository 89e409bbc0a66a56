"""vLLM's Ray executor, taught to pass our variables on and to place ranks that have no GPU."""

import os
from typing import Any

from vllm import platforms
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM
from vllm.v1.executor import ray_executor_v2
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2, RayWorkerProc

from backend_plugin.host.current import RAY_CPU, current_device


class CpuRayWorker(RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        """Ray numbers no CPUs. With ranks in their place, each learns how many share its node."""
        return ray_executor_v2.ray.get_runtime_context().get_node_id(), [self._init_kwargs["rank"]]


class PluginRayExecutor(RayExecutorV2):
    def _init_executor(self) -> None:
        # vLLM names the actor's class in the middle of this method, and offers no hook for it.
        ray_executor_v2.RayWorkerProc = CpuRayWorker if _ranks_are_cpus() else RayWorkerProc
        try:
            super()._init_executor()
        finally:
            ray_executor_v2.RayWorkerProc = RayWorkerProc

    @staticmethod
    def _get_actor_resource_kwargs() -> dict[str, Any]:
        """The placement group has reserved a CPU for each rank, and Ray refuses it by that name."""
        return {} if _ranks_are_cpus() else RayExecutorV2._get_actor_resource_kwargs()

    def _build_runtime_env(self) -> dict[str, Any]:
        """vLLM copies the environment only after an actor has chosen its platform."""
        environment = super()._build_runtime_env()
        # Ray shows these to anyone who asks. A secret is read later, and arrives with vLLM's copy.
        ours = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("BACKEND_PLUGIN_") and not name.endswith("_TOKEN")
        }
        ours["BACKEND_PLUGIN_DEVICE"] = current_device().name
        # Left unset, Ray would set it to 1, which a rank could not tell from the user's choice.
        if threads := os.environ.get("OMP_NUM_THREADS"):
            ours["OMP_NUM_THREADS"] = threads
        elif _ranks_are_cpus() and "OMP_NUM_THREADS" not in environment["env_vars"]:
            ours[OMP_NUM_THREADS_SET_BY_VLLM] = "1"
        environment["env_vars"] = {**ours, **environment["env_vars"]}
        return environment


def _ranks_are_cpus() -> bool:
    return platforms.current_platform.ray_device_key == RAY_CPU

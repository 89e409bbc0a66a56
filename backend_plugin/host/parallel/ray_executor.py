"""vLLM's Ray executor, taught to pass our variables on and to place ranks that have no GPU."""

import os
from typing import Any

from vllm import platforms
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM
from vllm.v1.executor import ray_executor_v2
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2, RayWorkerProc

from backend_plugin.compat.patching import rebound
from backend_plugin.host.current import RAY_CPU, current_device


class CpuRayWorker(RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        """Ray gives CPUs no ids, so each worker reports its rank as the id of its device.

        vLLM then tells each worker the ids on its node, and so how many ranks share that node.
        """
        return ray_executor_v2.ray.get_runtime_context().get_node_id(), [self._init_kwargs["rank"]]


class PluginRayExecutor(RayExecutorV2):
    def _init_executor(self) -> None:
        actor_class = CpuRayWorker if _ranks_are_cpus() else RayWorkerProc
        with rebound("ray_cpu_workers", ray_executor_v2, RayWorkerProc=actor_class):
            super()._init_executor()

    @staticmethod
    def _get_actor_resource_kwargs() -> dict[str, Any]:
        """A CPU rank asks for nothing, because the placement group has already reserved its CPU.

        vLLM would ask for "CPU" as a custom resource, which Ray does not allow.
        """
        return {} if _ranks_are_cpus() else RayExecutorV2._get_actor_resource_kwargs()

    def _build_runtime_env(self) -> dict[str, Any]:
        """Add our variables. vLLM's own copy arrives after an actor has chosen its platform."""
        environment = super()._build_runtime_env()
        # Ray shows these values to anyone who asks, so the token is left out. It is needed only
        # later, and arrives with vLLM's copy.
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

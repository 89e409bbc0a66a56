"""A worker's compute threads: their plan from vLLM's config, and their number in each step."""

import os
import time
from functools import partial

import torch
from vllm.config import ParallelConfig, VllmConfig
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM

from backend_plugin.core.device import Device
from backend_plugin.core.log import logger, optional_step
from backend_plugin.host.sizing.workload import Workload
from backend_plugin.settings import Options
from backend_plugin.system.affinity import confine_threads, openmp_places
from backend_plugin.system.contention import WINDOW_SECONDS, Contention, read_clocks
from backend_plugin.system.machine import Machine
from backend_plugin.system.threads import ThreadPlan, format_cpus, plan_threads


def plan_rank(
    parallel: ParallelConfig, options: Options, device: Device, local_rank: int = 0
) -> ThreadPlan:
    # vLLM sets OMP_NUM_THREADS for its workers if the user has not. Its guess counts hyperthreads,
    # and misses the quota of a container that sees only its own cgroup.
    if os.environ.pop(OMP_NUM_THREADS_SET_BY_VLLM, None):
        os.environ.pop("OMP_NUM_THREADS", None)
    # Ray places the ranks itself, and then tells each of them the devices on its node.
    placed = parallel.assigned_physical_gpu_ids if parallel.use_ray else None
    ranks = len(placed) if placed else parallel.local_world_size
    on_host = device.capabilities.shares_host_memory
    return plan_threads(Machine(), options.threads, on_host, ranks, local_rank % ranks)


def check_threads(config: VllmConfig, device: Device) -> None:
    """Raises now what a worker would raise later. Ray's workers may be on other machines."""
    if not config.parallel_config.use_ray:
        plan_rank(config.parallel_config, Options.parse(config.additional_config), device)


def describe_rank(plan: ThreadPlan, device: Device) -> dict[str, str | int]:
    """The facts that the start-up log and `doctor` both show."""
    facts = {name: value for name, value in device.describe().items() if name != "threads"}
    return {**facts, "cpus": format_cpus(plan.cpus), "threads": plan.threads}


class ComputeThreads:
    """Create it before the device starts, which places its memory by the affinity mask."""

    def __init__(self, config: VllmConfig, device: Device, local_rank: int) -> None:
        options = Options.parse(config.additional_config)
        self.plan = plan = plan_rank(config.parallel_config, options, device, local_rank)
        self._workload = Workload.of(config.model_config)
        self._thread_speed = device.capabilities.thread_speed
        self._count, self._contention = plan.threads, None
        if plan.is_default and plan.threads > 1 and device.capabilities.shares_host_memory:
            self._contention = Contention(plan, partial(read_clocks, Machine(), plan))
        self._openmp_pins, self._confined_at = bool(openmp_places()), 0.0
        if self._openmp_pins:
            logger.info(
                "OpenMP's binding variables only choose the CPUs: threads are not pinned to one "
                "each, because OpenMP would put every rank's on the same ones."
            )
        if self._openmp_pins or plan.cpus != os.sched_getaffinity(0):
            self._confine()

    def begin_step(self, tokens: int) -> None:
        now = time.monotonic()
        if self._contention:
            op_seconds = self._workload.multiplies_per_op(tokens) / self._thread_speed
            if (count := self._contention.threads_for_step(now, op_seconds)) != self._count:
                self._count = count
                torch.set_num_threads(count)
        # OpenMP pins each thread that it starts, and starts new ones when its team grows back.
        if self._openmp_pins and now - self._confined_at >= WINDOW_SECONDS:
            self._confined_at = now
            self._confine()

    def end_step(self) -> None:
        if self._contention:
            self._contention.end_step(time.monotonic())

    def _confine(self) -> None:
        with optional_step("keep the threads on their CPUs"):
            confine_threads(self.plan.cpus)

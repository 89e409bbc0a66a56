"""A worker's compute threads: their budget from vLLM's config, and their number in each step."""

import os
import time
from functools import partial

import torch
from vllm.config import ParallelConfig, VllmConfig
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM

from backend_plugin.core.device import Device
from backend_plugin.core.log import best_effort, logger
from backend_plugin.host.parallel.placement import place_on_machine, placement_of
from backend_plugin.host.sizing.workload import Workload
from backend_plugin.settings import Options
from backend_plugin.system.affinity import confine_threads, openmp_places
from backend_plugin.system.contention import WINDOW_SECONDS, Contention, read_clocks
from backend_plugin.system.machine import Machine
from backend_plugin.system.numa_ranks import bind_ranks
from backend_plugin.system.threads import ThreadBudget, format_cpus, thread_budget


def budget_of_rank(
    parallel: ParallelConfig, options: Options, device: Device, local_rank: int = 0
) -> ThreadBudget:
    # vLLM sets OMP_NUM_THREADS for its workers if the user has not. Its guess counts hyperthreads,
    # and misses the quota of a container that sees only its own cgroup.
    ignore_omp = bool(os.environ.get(OMP_NUM_THREADS_SET_BY_VLLM))
    rank, ranks = place_on_machine(parallel, local_rank)
    on_cpu, bound = device.capabilities.shares_host_memory, None
    if binding := placement_of(parallel).binding:
        bound = [one.cpus for one in bind_ranks(Machine(), binding, ranks)]
    return thread_budget(Machine(), options.threads, on_cpu, ranks, rank, ignore_omp, bound)


def check_threads(config: VllmConfig, device: Device) -> None:
    """Report bad thread settings before any worker starts.

    Ray's workers may run on other machines, so they have to check for themselves.
    """
    if not config.parallel_config.use_ray:
        budget_of_rank(config.parallel_config, Options.parse(config.additional_config), device)


def describe_rank(budget: ThreadBudget, device: Device) -> dict[str, str | int]:
    """The facts that the start-up log and `doctor` both show."""
    facts = {name: value for name, value in device.describe().items() if name != "threads"}
    return {**facts, "cpus": format_cpus(budget.cpus), "threads": budget.threads}


class ComputeThreads:
    """Confines a worker to its CPUs, and adjusts its thread count from step to step.

    Create it before the device starts, because the device places memory by the affinity mask.
    """

    def __init__(self, config: VllmConfig, device: Device, local_rank: int) -> None:
        options = Options.parse(config.additional_config)
        self.budget = budget = budget_of_rank(config.parallel_config, options, device, local_rank)
        # Whatever reads the variable later in this worker must not find vLLM's guess either.
        if os.environ.pop(OMP_NUM_THREADS_SET_BY_VLLM, None):
            os.environ.pop("OMP_NUM_THREADS", None)
        self._workload = Workload.of(config.model_config)
        self._thread_speed = device.capabilities.thread_speed
        self._count, self._contention = budget.threads, None
        if budget.is_default and budget.threads > 1 and device.capabilities.shares_host_memory:
            self._contention = Contention(budget, partial(read_clocks, Machine(), budget))
        self._openmp_pins, self._confined_at = bool(openmp_places()), 0.0
        if self._openmp_pins:
            logger.info(
                "OpenMP's binding variables only choose the CPUs: threads are not pinned to one "
                "each, because OpenMP would put every rank's on the same ones."
            )
        if self._openmp_pins or budget.cpus != os.sched_getaffinity(0):
            self._confine()

    def begin_step(self, tokens: int) -> None:
        now = time.monotonic()
        if self._contention:
            op_seconds = self._workload.multiplies_per_op(tokens) / self._thread_speed
            if (count := self._contention.threads_for_step(now, op_seconds)) != self._count:
                self._count = count
                torch.set_num_threads(count)
        # OpenMP pins each thread that it starts, and starts new ones whenever the count rises.
        if self._openmp_pins and now - self._confined_at >= WINDOW_SECONDS:
            self._confined_at = now
            self._confine()

    def end_step(self) -> None:
        if self._contention:
            self._contention.end_step(time.monotonic())

    def _confine(self) -> None:
        with best_effort("keep the threads on their CPUs"):
            confine_threads(self.budget.cpus)

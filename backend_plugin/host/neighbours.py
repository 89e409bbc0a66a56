"""Ranks on one host divide its cores and its memory."""

import os
import socket
from pathlib import Path
from typing import Any, TypeVar

from vllm.config import ParallelConfig
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM

from backend_plugin.core.device import Device
from backend_plugin.core.log import logger, optional_step
from backend_plugin.core.machine import Machine
from backend_plugin.core.memory import Memory, pool_memory
from backend_plugin.host.process_groups import gather

Need = TypeVar("Need")


def take_share_of_cores(parallel: ParallelConfig, local_rank: int) -> None:
    """Call before the device starts: it sizes its threads and places its memory by the result."""
    # Ray places the ranks itself, and tells each of them the devices on its node.
    ranks = (
        len(parallel.assigned_physical_gpu_ids) if parallel.use_ray else parallel.local_world_size
    )
    machine = Machine()
    shares = machine.divide_cpus(ranks)
    if shares is None:
        logger.warning("The %d ranks on this host outnumber its CPUs, and will take turns.", ranks)
    elif ranks > 1:
        with optional_step("give each rank its own cores"):
            os.sched_setaffinity(0, shares[local_rank])
    # Unless the user chose a number, the executor has guessed one from all CPUs, hyperthreads too.
    if os.environ.pop(OMP_NUM_THREADS_SET_BY_VLLM, None) or not os.environ.get("OMP_NUM_THREADS"):
        threads = machine.default_threads(shares[local_rank], ranks) if shares else 1
        os.environ["OMP_NUM_THREADS"] = str(threads)


def pool_needs(need: Need, memory: Memory, device: Device, group: Any) -> tuple[list[Need], Memory]:
    """The needs of those ranks of `group` that draw on this rank's memory, and that memory.

    Every rank of the group must call this.
    """
    if not device.capabilities.shares_host_memory or group.world_size == 1:
        return [need], memory
    # Containers on one host share its boot id, but each has a name and limits of its own.
    host = Path("/proc/sys/kernel/random/boot_id").read_text(), socket.gethostname()
    near = [facts for place, *facts in gather((host, need, memory), group) if place == host]
    return [need for need, _ in near], pool_memory([memory for _, memory in near])

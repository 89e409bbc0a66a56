"""Divides a machine's memory among the ranks and the replicas that run on it."""

import socket
from pathlib import Path
from typing import TypeVar

from vllm.config import VllmConfig
from vllm.distributed import GroupCoordinator

from backend_plugin.core.device import Device
from backend_plugin.core.memory import Allowance, Memory, pool_memory, within_allowances
from backend_plugin.host.parallel.placement import placement_of
from backend_plugin.host.parallel.process_groups import gather

Need = TypeVar("Need")


def pool_needs(
    need: Need, memory: Memory, config: VllmConfig, device: Device, group: GroupCoordinator
) -> tuple[list[Need], Memory]:
    """Returns the needs of the ranks that share this rank's memory, and the state of that memory.

    Every rank of the group must call this.
    """
    if not device.capabilities.shares_host_memory:
        return [need], memory
    # Containers on one machine share its boot id, but each has a name and limits of its own.
    here = Path("/proc/sys/kernel/random/boot_id").read_text(), socket.gethostname()
    own: Allowance | None = placement_of(config.parallel_config).allowance
    near = [rank[1:] for rank in gather((here, need, memory, own), group) if rank[0] == here]
    needs, views, allowances = zip(*near, strict=True)
    pooled = pool_memory(views)
    return list(needs), within_allowances(pooled, allowances) if own else pooled

"""Finds the ranks that run on one machine, and so must divide its memory."""

import socket
from pathlib import Path
from typing import TypeVar

from vllm.distributed import GroupCoordinator

from backend_plugin.core.device import Device
from backend_plugin.core.memory import Memory, pool_memory
from backend_plugin.host.parallel.process_groups import gather

Need = TypeVar("Need")


def pool_needs(
    need: Need, memory: Memory, device: Device, group: GroupCoordinator
) -> tuple[list[Need], Memory]:
    """Returns the needs of the ranks that share this rank's memory, and the state of that memory.

    Every rank of the group must call this.
    """
    if not device.capabilities.shares_host_memory or group.world_size == 1:
        return [need], memory
    # Containers on one machine share its boot id, but each has a name and limits of its own.
    here = Path("/proc/sys/kernel/random/boot_id").read_text(), socket.gethostname()
    near = [rank for rank in gather((here, need, memory), group) if rank[0] == here]
    return [need for _, need, _ in near], pool_memory([memory for _, _, memory in near])

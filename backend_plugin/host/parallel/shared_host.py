"""Ranks on one host divide its memory."""

import socket
from pathlib import Path
from typing import Any, TypeVar

from backend_plugin.core.device import Device
from backend_plugin.core.memory import Memory, pool_memory
from backend_plugin.host.parallel.process_groups import gather

Need = TypeVar("Need")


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

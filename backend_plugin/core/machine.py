"""The host's memory and CPUs, as far as this process may use them."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from backend_plugin.core import cgroup
from backend_plugin.core.memory import Memory

# Up to this many CPUs, hyperthreads are too large a part of the machine to leave idle.
_SMALL_MACHINE_CPUS = 4


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")  # where /proc and /sys are found

    def memory(self) -> Memory:
        host = psutil.virtual_memory()
        limits = cgroup.memory_limits(self.root)
        usage = psutil.Process().memory_info()
        return Memory(
            total=min([host.total, *(group.limit for group in limits)]),
            free=max(0, min([host.available, *(group.limit - group.used for group in limits)])),
            own=usage.rss - usage.shared,
        )

    def default_threads(self) -> int:
        """One per core in the affinity mask, and no more than the CPU quota keeps running."""
        cpus = os.sched_getaffinity(0)
        cores = len({self._core_of(cpu) for cpu in cpus})
        threads = max(cores, min(len(cpus), _SMALL_MACHINE_CPUS))
        quota = cgroup.cpu_quota(self.root)
        # Rounded down: one throttled thread stalls the others at every barrier.
        return threads if quota is None else max(1, min(threads, int(quota)))

    def numa_nodes(self) -> list[int]:
        """The nodes that hold the affinity mask's CPUs. Empty where the system does not say."""
        links = (link for cpu in os.sched_getaffinity(0) for link in self._cpu(cpu).glob("node*"))
        return sorted({int(link.name.removeprefix("node")) for link in links})

    def _cpu(self, cpu: int) -> Path:
        return self.root / f"sys/devices/system/cpu/cpu{cpu}"

    def _core_of(self, cpu: int) -> str:
        siblings = self._cpu(cpu) / "topology/thread_siblings_list"
        return siblings.read_text().strip() if os.access(siblings, os.R_OK) else str(cpu)

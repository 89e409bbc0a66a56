"""The machine's memory and CPUs, as far as this process may use them."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

import psutil

from backend_plugin.core.memory import Memory
from backend_plugin.system import cgroup

# Up to this many CPUs, hyperthreads are too large a part of the machine to leave idle.
_SMALL_MACHINE_CPUS = 4

Item = TypeVar("Item")


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")  # where /proc and /sys are found

    def memory(self) -> Memory:
        whole = psutil.virtual_memory()
        limits = cgroup.memory_limits(self.root)
        usage = psutil.Process().memory_info()
        return Memory(
            total=min([whole.total, *(group.limit for group in limits)]),
            free=max(0, min([whole.available, *(group.limit - group.used for group in limits)])),
            own=usage.rss - usage.shared,
        )

    def default_threads(self, cpus: set[int] | None = None, ranks: int = 1) -> int:
        """One thread for each core of `cpus`, or of the affinity mask, within the CPU quota.

        `ranks` processes share that quota.
        """
        cpus = cpus or os.sched_getaffinity(0)
        cores = len({self._core_of(cpu) for cpu in cpus})
        threads = max(cores, min(len(cpus), _SMALL_MACHINE_CPUS // ranks))
        return self.within_quota(threads, ranks)

    def within_quota(self, threads: int, ranks: int = 1) -> int:
        quota = cgroup.cpu_quota(self.root)
        # Round down, because one throttled thread would stall the others at every barrier.
        return threads if quota is None else max(1, min(threads, int(quota / ranks)))

    def divide_cpus(self, ranks: int, among: Collection[int] = ()) -> list[set[int]] | None:
        """These CPUs, or the affinity mask, in a share for each rank. None if there are too few.

        A share is some whole NUMA nodes or a part of one. Hyperthreads stay together, unless
        there are fewer cores than ranks.
        """
        cpus = sorted(among or os.sched_getaffinity(0))
        if ranks > len(cpus):
            return None
        cores: defaultdict[str, list[int]] = defaultdict(list)
        for cpu in cpus:
            cores[self._core_of(cpu)].append(cpu)
        units = list(cores.values()) if ranks <= len(cores) else [[cpu] for cpu in cpus]
        by_node: defaultdict[int | None, list[list[int]]] = defaultdict(list)
        for unit in units:
            by_node[self._node_of(unit[0])].append(unit)
        nodes = list(by_node.values())
        if ranks < len(nodes):
            shares = [[unit for node in run for unit in node] for run in _runs(nodes, ranks)]
        else:
            counts = [0] * len(nodes)
            for _ in range(ranks):  # each rank joins the node where it would get the most cores
                counts[max(range(len(nodes)), key=lambda i: len(nodes[i]) / (counts[i] + 1))] += 1
            shares = [run for node, n in zip(nodes, counts, strict=True) for run in _runs(node, n)]
        return [{cpu for unit in share for cpu in unit} for share in shares]

    def busy_seconds(self, cpus: Collection[int]) -> float:
        """How long any process has computed on these CPUs since boot. 0 if the system won't say.

        Processes of low priority would yield to this one, so their time counts only if this
        process has a low priority too.
        """
        ticks, is_nice = 0, os.nice(0) > 0
        with suppress(OSError), (self.root / "proc/stat").open() as lines:
            next(lines, None)  # the sum of all CPUs
            for line in takewhile(lambda line: line.startswith("cpu"), lines):
                name, user, nice, system, _ = line.split(maxsplit=4)
                if int(name.removeprefix("cpu")) in cpus:
                    ticks += int(user) + int(system) + (int(nice) if is_nice else 0)
        return ticks / os.sysconf("SC_CLK_TCK")

    def numa_nodes(self) -> list[int]:
        """The nodes that hold the affinity mask's CPUs. Empty where the system does not say."""
        return sorted(self.cpus_by_node())

    def cpus_by_node(self) -> dict[int, set[int]]:
        """The affinity mask's CPUs. Empty where the system does not say."""
        nodes = defaultdict[int, set[int]](set)
        for cpu in os.sched_getaffinity(0):
            if (node := self._node_of(cpu)) is not None:
                nodes[node].add(cpu)
        return dict(nodes)

    def node_memory(self, node: int) -> Memory:
        """One NUMA node's memory, with its page cache counted as free."""
        text = (self.root / f"sys/devices/system/node/node{node}/meminfo").read_text()
        sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\S+): +(\d+) kB", text)}
        free = sizes["MemFree"] + sizes.get("Active(file)", 0) + sizes.get("Inactive(file)", 0)
        return Memory(sizes["MemTotal"], free, own=0)

    def _node_of(self, cpu: int) -> int | None:
        links = self._cpu(cpu).glob("node*")
        return next((int(link.name.removeprefix("node")) for link in links), None)

    def _cpu(self, cpu: int) -> Path:
        return self.root / f"sys/devices/system/cpu/cpu{cpu}"

    def _core_of(self, cpu: int) -> str:
        siblings = self._cpu(cpu) / "topology/thread_siblings_list"
        return siblings.read_text().strip() if os.access(siblings, os.R_OK) else str(cpu)


def _runs(items: Sequence[Item], count: int) -> list[list[Item]]:
    """Split `items` into `count` consecutive runs whose lengths differ by at most one."""
    size = len(items)
    return [list(items[size * run // count : size * (run + 1) // count]) for run in range(count)]

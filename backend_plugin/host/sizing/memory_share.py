"""Keeps a worker to its share of the memory, beside other replicas or under --numa-bind."""

from vllm.config import ParallelConfig

from backend_plugin.core.device import Device
from backend_plugin.core.log import best_effort
from backend_plugin.core.memory import Allowance
from backend_plugin.host.parallel.placement import place_on_machine, placement_of, set_allowance
from backend_plugin.system import numa
from backend_plugin.system.machine import Machine
from backend_plugin.system.numa_ranks import bind_ranks, node_allowance


def take_memory_share(parallel: ParallelConfig, device: Device, local_rank: int) -> None:
    """Call it while the worker still has all of the machine's CPUs, and before it loads weights."""
    placement, shares = placement_of(parallel), list[Allowance]()
    rank, ranks = place_on_machine(parallel, local_rank)
    if placement.free_bytes is not None:
        # Replicas load at the same time, so what is free now says little about the others' needs.
        shares.append(Allowance(device.memory().total // ranks, placement.free_bytes // ranks))
    if placement.binding:
        bound = bind_ranks(Machine(), placement.binding, ranks)
        with best_effort("bind memory to a NUMA node"):
            if share := node_allowance(Machine(), bound, rank):
                numa.bind_memory(bound[rank].nodes)
                shares.append(share)
    if shares:
        least = Allowance(min(one.total for one in shares), min(one.usable for one in shares))
        set_allowance(parallel, least)

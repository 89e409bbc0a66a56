"""Gives each rank of a machine its CPUs and its NUMA nodes, under --numa-bind."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import warn_once
from backend_plugin.core.memory import Allowance
from backend_plugin.system.machine import Machine
from backend_plugin.system.numa import NumaBinding
from backend_plugin.system.threads import listed_cpus


@dataclass(frozen=True)
class BoundRank:
    cpus: set[int]
    nodes: set[int]  # for its memory; empty where the system shows no nodes


def bind_ranks(machine: Machine, binding: NumaBinding, ranks: int) -> list[BoundRank]:
    by_node = machine.cpus_by_node()
    if binding.nodes is not None:
        _check_nodes(binding.nodes, sorted(by_node), ranks)
    if binding.cpus is not None:
        shares = listed_cpus(f"--numa-bind-cpus {' '.join(binding.cpus)}", binding.cpus, ranks)
    elif binding.nodes is not None:
        counts = Counter(binding.nodes)
        parts = {node: _divide(machine, count, by_node[node]) for node, count in counts.items()}
        shares = [parts[node].pop(0) for node in binding.nodes]
    elif ranks < len(by_node):
        warn_once(
            f"--numa-bind keeps each rank to one NUMA node, so {ranks} of the {len(by_node)} nodes "
            "will work. Raise --data-parallel-size or --tensor-parallel-size to use them all."
        )
        shares = [by_node[node] for node in sorted(by_node)[:ranks]]
    else:
        shares = _divide(machine, ranks, os.sched_getaffinity(0))
    if binding.nodes is not None:
        return [BoundRank(cpus, {node}) for cpus, node in zip(shares, binding.nodes, strict=True)]
    return [BoundRank(cpus, {node for node in by_node if by_node[node] & cpus}) for cpus in shares]


def node_allowance(machine: Machine, bound: Sequence[BoundRank], rank: int) -> Allowance | None:
    """The rank's share of its nodes' memory. The process's present memory comes on top of it."""
    total, usable = 0, machine.memory().own
    for node in bound[rank].nodes:
        memory, users = machine.node_memory(node), sum(node in other.nodes for other in bound)
        total, usable = total + memory.total // users, usable + memory.free // users
    return Allowance(total, usable) if total else None


def _check_nodes(nodes: Sequence[int], available: Sequence[int], ranks: int) -> None:
    if len(nodes) != ranks:
        raise PluginError(
            f"--numa-bind-nodes has {len(nodes)} entries, for {ranks} ranks on this machine. "
            "Give one node for each rank of each replica."
        )
    if unknown := sorted(set(nodes).difference(available)):
        raise PluginError(
            f"--numa-bind-nodes names node {unknown[0]}, but this process's CPUs are on the nodes "
            f"{list(available)}."
        )


def _divide(machine: Machine, ranks: int, cpus: set[int]) -> list[set[int]]:
    if (shares := machine.divide_cpus(ranks, cpus)) is None:
        raise PluginError(f"--numa-bind cannot give {ranks} ranks their own of {len(cpus)} CPUs.")
    return shares

"""--numa-bind on a made-up machine: 16 CPUs, whose first and last four are on node 0."""

import os

import pytest

from backend_plugin.core.errors import PluginError
from backend_plugin.core.memory import Allowance, Memory, within_allowances
from backend_plugin.system.machine import Machine
from backend_plugin.system.numa import NumaBinding
from backend_plugin.system.numa_ranks import bind_ranks, node_allowance
from backend_plugin.system.threads import format_cpus, thread_budget
from tests.support.cgroups import write_node_memory, write_numa_nodes


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    write_numa_nodes(tmp_path, lambda cpu: 2 * (4 <= cpu < 12))
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        (NumaBinding(), [("0-3,12-15", {0})]),
        (NumaBinding(), [("0-3,12-15", {0}), ("4-11", {2})]),
        (NumaBinding(), [("0-3", {0}), ("12-15", {0}), ("4-7", {2}), ("8-11", {2})]),
        (NumaBinding(nodes=[2, 0, 2]), [("4-7", {2}), ("0-3,12-15", {0}), ("8-11", {2})]),
        (NumaBinding(cpus=["5", "2-4"]), [("5", {2}), ("2-4", {0, 2})]),
        (NumaBinding([0], ["4-7"]), [("4-7", {0})]),
    ],
)
def test_each_rank_gets_its_cpus_and_its_node(machine, binding, expected, plugin_warnings):
    bound = bind_ranks(machine, binding, len(expected))
    assert [(format_cpus(one.cpus), one.nodes) for one in bound] == expected
    budget = thread_budget(machine, None, True, len(bound), bound=[one.cpus for one in bound])
    assert (budget.cpus, budget.threads) == (bound[0].cpus, len(bound[0].cpus))
    leaves_a_node_idle = binding == NumaBinding() and len(expected) == 1
    assert any("1 of the 2 nodes" in text for text in plugin_warnings) == leaves_a_node_idle


@pytest.mark.parametrize(
    ("binding", "ranks", "message"),
    [
        (NumaBinding(nodes=[0]), 2, "1 entries, for 2 ranks"),
        (NumaBinding(nodes=[1]), 1, r"node 1, but .* on the nodes \[0, 2\]"),
        (NumaBinding(nodes=[0] * 9), 9, "9 ranks their own of 8 CPUs"),
        (NumaBinding(cpus=["8-16"]), 1, "--numa-bind-cpus 8-16 names CPUs beyond"),
    ],
)
def test_a_binding_that_the_machine_cannot_give(machine, binding, ranks, message):
    with pytest.raises(PluginError, match=message):
        bind_ranks(machine, binding, ranks)


def test_ranks_divide_their_nodes_memory_and_count_its_page_cache_as_free(machine, monkeypatch):
    monkeypatch.setattr(Machine, "memory", lambda self: Memory(2**40, 2**39, own=7))
    write_node_memory(machine.root, 0, total=900, free=100, page_cache=200)
    write_node_memory(machine.root, 2, total=800, free=400)
    bound = bind_ranks(machine, NumaBinding(nodes=[2, 0, 2]), 3)
    shares = [node_allowance(machine, bound, rank) for rank in range(3)]
    half = Allowance(400 * 1024, 200 * 1024 + 7)
    assert shares == [half, Allowance(900 * 1024, 300 * 1024 + 7), half]
    pooled = within_allowances(Memory(2**40, 2**39, own=21 + 1000), shares)
    assert pooled == Memory(1200 * 1024, 600 * 1024 - 1000, 1021)

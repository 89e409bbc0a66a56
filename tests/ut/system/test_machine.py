import os

import psutil
import pytest

from backend_plugin.core.errors import PluginError
from backend_plugin.system.machine import Machine
from tests.support.cgroups import MIB, write_cgroup, write_files, write_numa_nodes

versions = pytest.mark.parametrize("version", [1, 2])


@pytest.fixture
def cpus(monkeypatch):
    return lambda count: monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)))


@versions
@pytest.mark.parametrize("numa", [False, True])
def test_a_memory_limit_counts_without_the_page_cache(tmp_path, version, numa):
    write_cgroup(tmp_path, version, memory=(512 * MIB, 300 * MIB), page_cache=100 * MIB)
    if numa:
        write_numa_nodes(tmp_path, lambda cpu: cpu % 2)
    memory = Machine(tmp_path).memory()
    assert (memory.total, memory.free) == (512 * MIB, 312 * MIB)


@pytest.mark.parametrize("version", [1, 2, None])
def test_without_a_limit_the_host_counts(tmp_path, version):
    if version:
        write_cgroup(tmp_path, version)
    machine = Machine(tmp_path)
    assert machine.memory().total == psutil.virtual_memory().total
    assert machine.numa_nodes() == []


@pytest.mark.parametrize("ancestor", ["/pod", "/"])
def test_an_ancestors_limits_bind(tmp_path, cpus, ancestor):
    cpus(16)
    write_cgroup(tmp_path, 2, memory=(900 * MIB, 100 * MIB), cpus=8)
    write_cgroup(tmp_path, 2, memory=(600 * MIB, 500 * MIB), cpus=3, at=ancestor)
    assert Machine(tmp_path).memory().free == 100 * MIB
    assert Machine(tmp_path).default_threads() == 3


def test_an_unreadable_limit_is_not_taken_for_none(tmp_path):
    write_cgroup(tmp_path, 2, memory=("lots", 0))
    with pytest.raises(PluginError, match=r"memory\.max holds"):
        Machine(tmp_path).memory()


@versions
@pytest.mark.parametrize(
    ("mask", "quota", "threads"),
    [(1, None, 1), (2, None, 2), (64, None, 64), (64, 2, 2), (64, 2.5, 2), (64, 0.3, 1), (2, 8, 2)],
)
def test_threads_match_the_mask_and_the_quota(tmp_path, cpus, version, mask, quota, threads):
    cpus(mask)
    write_cgroup(tmp_path, version, cpus=quota)
    assert Machine(tmp_path).default_threads() == threads


@pytest.mark.parametrize(("mask", "threads"), [(2, 2), (4, 4), (32, 16)])
def test_hyperthreads_count_only_on_small_machines(tmp_path, cpus, mask, threads):
    cpus(mask)
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_files(tmp_path, {path.format(cpu): f"{cpu & ~1}-{cpu | 1}" for cpu in range(mask)})
    assert Machine(tmp_path).default_threads() == threads


def test_numa_nodes_are_those_of_the_mask(tmp_path, cpus):
    cpus(8)
    write_numa_nodes(tmp_path, lambda cpu: cpu // 2)
    cpus(3)
    assert Machine(tmp_path).numa_nodes() == [0, 1]


def write_topology(root, cpus, cores, node_of_core):
    """CPU c is a hyperthread of core c % cores, as Linux numbers them on x86."""
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_files(root, {path.format(cpu): f"core {cpu % cores}" for cpu in range(cpus)})
    write_numa_nodes(root, lambda cpu: node_of_core[cpu % cores])


@pytest.mark.parametrize(
    ("nodes", "ranks", "cores"),
    [
        ("00001111", 2, [{0, 1, 2, 3}, {4, 5, 6, 7}]),
        ("01010101", 4, [{0, 2}, {4, 6}, {1, 3}, {5, 7}]),
        ("00001111", 3, [{0, 1}, {2, 3}, {4, 5, 6, 7}]),
        ("00112233", 2, [{0, 1, 2, 3}, {4, 5, 6, 7}]),
        ("01111111", 2, [{1, 2, 3}, {4, 5, 6, 7}]),
        ("00000000", 3, [{0, 1}, {2, 3, 4}, {5, 6, 7}]),
    ],
)
def test_ranks_take_whole_cores_and_straddle_no_node(tmp_path, cpus, nodes, ranks, cores):
    cpus(16)
    write_topology(tmp_path, 16, 8, nodes)
    machine = Machine(tmp_path)
    shares = machine.divide_cpus(ranks)
    assert shares == [share | {core + 8 for core in share} for share in cores]
    assert [machine.default_threads(share, ranks) for share in shares] == list(map(len, cores))


def test_ranks_split_hyperthreads_only_when_cores_run_out(tmp_path, cpus):
    cpus(4)
    write_topology(tmp_path, 4, 2, "00")
    assert Machine(tmp_path).divide_cpus(4) == [{0}, {1}, {2}, {3}]
    assert Machine(tmp_path).divide_cpus(5) is None


def test_ranks_divide_the_quota(tmp_path, cpus):
    cpus(64)
    write_cgroup(tmp_path, 2, cpus=9)
    machine = Machine(tmp_path)
    assert [machine.default_threads(share, 2) for share in machine.divide_cpus(2)] == [4, 4]

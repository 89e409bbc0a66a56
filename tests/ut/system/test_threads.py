import os

import pytest

from backend_plugin.core.errors import PluginError
from backend_plugin.system.contention import Contention, Reading
from backend_plugin.system.machine import Machine
from backend_plugin.system.threads import ThreadBudget, format_cpus, thread_budget
from tests.support.cgroups import write_cgroup, write_files

BIND, RESERVE = "VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_NUM_OF_RESERVED_CPU"


@pytest.fixture
def budget(tmp_path, monkeypatch):
    """On 16 CPUs, under the given variables and quota."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))

    def make(variables, option=None, on_cpu=True, ranks=1, rank=0, quota=None):
        for name in (BIND, RESERVE, "OMP_NUM_THREADS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        write_cgroup(tmp_path, 2, cpus=quota)
        made = thread_budget(Machine(tmp_path), option, on_cpu, ranks, rank)
        return format_cpus(made.cpus), made.threads, made.is_default

    return make


@pytest.mark.parametrize(
    ("variables", "settings", "expected"),
    [
        ({}, {}, ("0-15", 16, True)),
        ({}, {"quota": 1.5}, ("0-15", 1, True)),
        ({}, {"ranks": 2, "rank": 1}, ("8-15", 8, True)),
        ({}, {"ranks": 2, "rank": 1, "on_cpu": False}, ("0-15", 8, True)),
        ({"OMP_NUM_THREADS": "4"}, {}, ("0-15", 4, False)),
        ({"OMP_NUM_THREADS": "4"}, {"option": 3}, ("0-15", 3, False)),
        ({BIND: "auto", RESERVE: "3"}, {}, ("0-15", 13, True)),
        ({RESERVE: "3"}, {"ranks": 2}, ("0-7", 6, True)),
        ({RESERVE: "99"}, {}, ("0-15", 1, True)),
        ({BIND: "nobind", "OMP_NUM_THREADS": "5"}, {"ranks": 2}, ("0-15", 5, False)),
        ({BIND: " 2-4, 9 ", "OMP_NUM_THREADS": "16"}, {}, ("2-4,9", 4, False)),
        ({BIND: "0-3|10-15"}, {"ranks": 2, "rank": 1}, ("10-15", 6, False)),
        ({BIND: "0-3|10-15"}, {"ranks": None}, ("0-3", 4, False)),
        ({BIND: "0-7"}, {"quota": 2}, ("0-7", 2, False)),
        ({BIND: "0-7"}, {"on_cpu": False}, ("0-15", 16, True)),
    ],
)
def test_cpus_and_threads(budget, variables, settings, expected):
    assert budget(variables, **settings) == expected


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        ({BIND: "0-"}, {}, "=0- is not auto"),
        ({BIND: "7-3"}, {}, "is not auto"),
        ({BIND: "0-31"}, {}, "beyond those of this process, 0-15"),
        ({BIND: "0-3|4-7"}, {}, "2 lists of CPUs, for 1 ranks"),
        ({BIND: "0-3"}, {"option": 5}, "may run on 4 CPUs"),
        ({RESERVE: "-1"}, {}, RESERVE),
        ({"OMP_NUM_THREADS": "0"}, {}, "OMP_NUM_THREADS"),
    ],
)
def test_bad_settings_are_named(budget, variables, settings, message):
    with pytest.raises(PluginError, match=message):
        budget(variables, **settings)


def test_more_threads_than_the_quota_draw_a_warning(budget, plugin_warnings):
    assert budget({"OMP_NUM_THREADS": "8"}, quota=2)[1] == 8
    assert ["quota keeps only 2" in warning for warning in plugin_warnings] == [True]


@pytest.mark.parametrize(("niceness", "ticks"), [(0, 44), (10, 66)])
def test_busy_time_is_that_of_rivals_on_our_cpus(tmp_path, monkeypatch, niceness, ticks):
    assert Machine(tmp_path).busy_seconds({0}) == 0
    lines = [
        "cpu  9 9 9 9 9",
        "cpu0 1 2 3 500 7",
        "cpu2 10 20 30 500 7",
        "cpu3 900 0 0 0 0",
        "intr 5",
    ]
    write_files(tmp_path, {"proc/stat": "\n".join(lines)})
    monkeypatch.setattr(os, "nice", lambda increment: niceness)
    seconds = Machine(tmp_path).busy_seconds({0, 1, 2})
    assert seconds * os.sysconf("SC_CLK_TCK") == pytest.approx(ticks)


class Host:
    """Simulated clocks, on which other processes take a given number of CPUs."""

    def __init__(self, cpus, threads):
        self.now = self.others = self.own = 0.0
        self.contention = Contention(ThreadBudget(frozenset(range(cpus)), threads, True), self.read)

    def read(self):
        return Reading(self.now, self.others + self.own, self.own)

    def pause(self, seconds, taken):
        self.now += seconds
        self.others += seconds * taken

    def step(self, seconds, taken, op_seconds=1e-4):
        """Runs steps of 10 ms for that long. Returns the threads of each."""
        counts = []
        for _ in range(round(seconds * 100)):
            counts.append(self.contention.threads_for_step(self.now, op_seconds))
            self.pause(0.01, taken(counts[-1]) if callable(taken) else taken)
            self.own += 0.01 * counts[-1]
            self.contention.end_step(self.now)
        return counts


@pytest.mark.parametrize(
    ("cpus", "threads", "taken", "expected"),
    [
        (2, 2, 0, 2),
        (2, 2, 0.3, 2),
        (2, 2, 0.5, 1),
        (2, 2, 1.9, 1),
        (96, 96, 9.8, 86),
        (96, 48, 30, 48),
    ],
)
def test_threads_give_way_to_neighbours_and_come_back(cpus, threads, taken, expected):
    host = Host(cpus, threads)
    assert set(host.step(2, taken)[50:]) == {expected}
    assert set(host.step(1, 0)[45:]) == {threads}


def test_neighbours_that_would_give_way_do_not_keep_our_cpus():
    host = Host(32, 32)
    assert host.step(1, 31)[-1] == 1
    assert set(host.step(15, taken=lambda threads: 32 - threads)[1000:]) == {32}


def test_trying_all_threads_again_takes_little_of_the_time():
    counts = Host(2, 2).step(60, 1)[50:]
    assert 0 < counts.count(2) < 0.03 * len(counts)


def test_a_short_burst_costs_no_thread():
    host = Host(2, 2)
    assert {*host.step(0.42, 0), *host.step(0.19, 1), *host.step(1, 0)} == {2}


def test_a_client_that_takes_turns_with_us_costs_no_thread():
    host = Host(2, 2)
    for _ in range(20):
        host.pause(1, taken=2)
        assert set(host.step(0.3, 0)) == {2}


def test_neighbours_are_remembered_over_a_short_pause_only():
    host = Host(2, 2)
    host.step(1, 1)
    host.pause(1, taken=2)
    assert host.step(0.01, 1) == [1]
    host.pause(60, taken=2)
    assert host.step(0.01, 1) == [2]


def test_long_ops_keep_their_threads_on_a_full_host():
    host = Host(96, 96)
    assert host.step(1, 95)[-1] == 1
    assert host.step(0.01, 95, op_seconds=0.205) == [20]
    assert host.step(0.01, 95, op_seconds=5) == [96]

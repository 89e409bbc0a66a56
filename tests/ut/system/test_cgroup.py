import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.core.errors import PluginError
from backend_plugin.system import cgroup
from backend_plugin.system.machine import Machine
from tests.support.cgroups import MIB, write_cgroup, write_files


@pytest.mark.parametrize("hard_limit", [None, 900 * MIB])
@pytest.mark.parametrize("group", ["pod", "pod/app"])
def test_memory_high_is_a_limit(tmp_path, hard_limit, group):
    write_cgroup(tmp_path, 2, memory=(hard_limit, 100 * MIB), at=group)
    write_files(tmp_path, {f"sys/fs/cgroup/{group}/memory.high": 400 * MIB})
    memory = Machine(tmp_path).memory()
    assert (memory.total, memory.free) == (400 * MIB, 300 * MIB)


def test_the_limit_of_an_ancestor_that_v1_hides(tmp_path):
    write_cgroup(tmp_path, 1, memory=(None, 100 * MIB))
    stat = f"rss 1\nhierarchical_memory_limit {400 * MIB}"
    write_files(tmp_path, {"sys/fs/cgroup/memory/memory.stat": stat})
    memory = Machine(tmp_path).memory()
    assert (memory.total, memory.free) == (400 * MIB, 300 * MIB)


def test_mounts_with_odd_names(tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": r"0::/a\x2db.slice/app"})
    write_files(tmp_path, {"my groups/app/cpu.max": "150000 100000"})
    (tmp_path / "proc/self/mountinfo").write_bytes(
        b"20 1 8:1 / /media/caf\xe9 rw - vfat  rw\n"
        rb"30 24 0:26 /a\134x2db.slice /my\040groups rw - cgroup2 none rw"
    )
    assert cgroup.cpu_quota(tmp_path) == 1.5


WORDS = st.sampled_from(
    [b"max", b"0", b"-1", b"100000", b"9" * 5000, b"1e3", b" ", b"\n", b":", b" - ", b"/", b".."]
) | st.sampled_from([b"cgroup2", b"\\000", b"\\777", b"inactive_file ", b"0::/", b"\xff", b"\0"])


@settings(max_examples=300)
@given(data=st.data(), version=st.sampled_from([1, 2]))
def test_any_files_give_limits_or_a_clear_error(data, version):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_cgroup(root, version, memory=(500 * MIB, 100 * MIB), cpus=2)
        files = sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file())
        for name in data.draw(st.lists(st.sampled_from(files), min_size=1, max_size=2)):
            old = (root / name).read_bytes()
            start, end = (data.draw(st.integers(0, len(old))) for _ in range(2))
            noise = b"".join(data.draw(st.lists(WORDS | st.binary(max_size=4), max_size=5)))
            (root / name).write_bytes(old[:start] + noise + old[end:])
        with suppress(PluginError):
            memory = Machine(root).memory()
            assert 0 <= memory.free <= memory.total
        with suppress(PluginError):
            assert Machine(root).default_threads() >= 1

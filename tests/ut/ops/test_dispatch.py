"""No kernel is chosen on a CPU that lacks a feature which its compiler flags allow."""

import json
import platform
import re
import subprocess
from pathlib import Path

import pytest

from backend_plugin.devices.cpu.extension import load_extension
from tests.support.remote_ops import ARM_CPUS
from tests.support.tools import ROOT, require_tool

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86's compilers"),
]


@pytest.fixture
def features(tmp_path):
    """By instruction set, as CMake passes them to the compiler."""
    ninja = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={require_tool('ninja')}"]
    configure = [require_tool("cmake"), "-S", ROOT, "-B", tmp_path, *ninja]
    subprocess.run([*configure, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"], check=True)
    commands = (x["command"] for x in json.loads((tmp_path / "compile_commands.json").read_text()))
    return {
        isa[1]: set(re.findall(r" -m(\S+)", command))
        for command in commands
        if (isa := re.search(r"-DISA=(\w+)", command))
    }


def test_every_compiler_flag_is_asked_of_the_cpu(features, tmp_path):
    program, source = tmp_path / "chosen_tables", ROOT / "tests/native/chosen_tables.cpp"
    compiler = [require_tool("c++"), "-std=c++17", "-I", ROOT / "csrc"]
    subprocess.run([*compiler, source, "-o", program], check=True)

    def chosen_without(feature):
        emulated = feature and not feature.startswith(("avx512", "avxvnni"))
        cpu = f"Haswell,-{feature}" if emulated else "Haswell"
        command = [require_tool("qemu-x86_64"), "-cpu", cpu, program, feature]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()

    assert chosen_without("") == ["avx512_vnni", "avx512_bf16"]
    assert chosen_without("f16c") == ["portable", "portable"]
    every_feature = set().union(*features.values())
    assert {"f16c", "avx512bf16"} < every_feature
    for feature in sorted(every_feature):
        first, second = chosen_without(feature)
        assert feature not in features[first] | features[second]


def test_the_newest_extensions_are_offered_where_linux_lists_them():
    flags, extension = Path("/proc/cpuinfo").read_text().split(), load_extension()
    assert ("avx_vnni" in extension.runnable_isas()) == ("avx_vnni" in flags)
    assert ("amx" in extension.runnable_isas()) <= ("amx_bf16" in flags)


def test_each_arm_cpu_gets_the_best_kernels_that_it_runs(tmp_path):
    program, source = tmp_path / "chosen_tables", ROOT / "tests/native/chosen_tables.cpp"
    compiler = [require_tool("aarch64-linux-gnu-g++"), "-std=c++17", "-static", "-I", ROOT / "csrc"]
    subprocess.run([*compiler, source, "-o", program], check=True)
    expected = {
        "neon": "neon neon",
        "neon_dot": "neon neon_dot",
        "neon_bf16": "neon_bf16 neon_bf16",
    }
    for isa, cpu in ARM_CPUS.items():
        command = [require_tool("qemu-aarch64"), "-cpu", cpu, program, ""]
        assert subprocess.check_output(command, text=True).split() == expected[isa].split()

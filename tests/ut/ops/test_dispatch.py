"""No kernel is chosen on a CPU that lacks a feature which its compiler flags allow."""

import json
import platform
import re
import subprocess

import pytest

from tests.support.tools import ROOT, require_tool

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has a choice to make"),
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
        emulated = feature and not feature.startswith("avx512")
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

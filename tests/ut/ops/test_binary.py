"""One binary serves every CPU and every supported torch."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from backend_plugin.core.errors import PluginError
from backend_plugin.devices.cpu.extension import LIBRARY_PATH, Extension, load_extension
from tests.support.tools import ROOT, require_tool


def test_our_abi_declarations_agree_with_torchs_headers():
    source = (
        "#include <torch/csrc/stable/c/shim.h>\n"
        "#include <torch/csrc/inductor/aoti_torch/c/shim.h>\n"
        '#include "bindings/torch_abi.h"\n'
    )
    includes = ["-I", Path(torch.__file__).parent / "include", "-I", ROOT / "csrc"]
    target = "-DTORCH_TARGET_VERSION=0x020a000000000000"
    command = [require_tool("c++"), "-std=c++20", "-fsyntax-only", target, *includes, "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def functions():
    """The name and the disassembly of each function."""
    if "avx2" not in load_extension().built_isas():
        pytest.skip("reads x86 code")
    listing = subprocess.check_output(
        [require_tool("objdump"), "-dC", "--no-show-raw-insn", LIBRARY_PATH], text=True
    )
    return re.findall(r"^[0-9a-f]+ <(.+)>:\n((?:.+\n)+)", listing, re.MULTILINE)


@pytest.mark.parametrize("kernel", ["avx512_bf16::BlockProduct", "avx512_vnni::", "avx2::Encoder"])
def test_the_compiler_keeps_a_kernels_prefetches_into_l1(functions, kernel):
    assert any(kernel in name and "prefetcht0" in body for name, body in functions)


def test_wide_instructions_stay_inside_their_instruction_sets_functions(functions):
    with_avx = {name for name, body in functions if "\tv" in body}
    with_avx512 = {name for name, body in functions if "%zmm" in body}
    assert with_avx512
    assert [name for name in with_avx if not re.search("::(avx|amx)", name)] == []
    assert [name for name in with_avx512 if not re.search("::(avx512|amx)", name)] == []
    with_tiles = {name for name, body in functions if re.search(r"%tmm|tilecfg|tilerelease", body)}
    assert with_tiles
    assert [name for name in with_tiles if "::amx::" not in name] == []


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    with pytest.raises(PluginError, match=r"ISA=mmx .* no such instruction set.* portable"):
        load_extension().select_isa("mmx")


def test_a_damaged_library_is_named(tmp_path):
    (tmp_path / "_ops.so").write_text("not a library")
    with pytest.raises(PluginError, match=r"extension cannot be loaded: .*_ops\.so.*Reinstall"):
        Extension(tmp_path / "_ops.so")

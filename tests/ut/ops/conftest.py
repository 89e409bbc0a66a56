"""The conformance suite runs each test on every build of the ops that this machine can run."""

import platform

import pytest
import torch

from backend_plugin.devices.cpu.extension import load_extension
from backend_plugin.devices.cpu.ops import CpuOps
from backend_plugin.devices.reference.ops import ReferenceOps
from tests.support.remote_ops import ARM_CPUS, RemoteLibrary, build_runner
from tests.support.tools import require_tool

_EXTENSION = load_extension()
_RUNNABLE = _EXTENSION.runnable_isas()
_NATIVE, _EXHAUSTIVE = [pytest.mark.native], [pytest.mark.native, pytest.mark.exhaustive]
_REMOTE = {"sanitized-avx2" if "avx2" in _RUNNABLE else "sanitized-portable": _NATIVE}
if platform.machine() == "x86_64":
    _REMOTE |= {"qemu-neon_bf16": _NATIVE, "qemu-neon_dot": _EXHAUSTIVE, "qemu-neon": _EXHAUSTIVE}
    # The builds with AVX-512 and AMX are emulated. The latter has most of the former's code too.
    _REMOTE |= {"plain-amx": _NATIVE, "sanitized-amx": _EXHAUSTIVE}
    _REMOTE["sanitized-avx512_bf16"] = _EXHAUSTIVE
    if "avx512" not in _RUNNABLE:
        _REMOTE["plain-avx512"] = _EXHAUSTIVE
_BUILDS = [*_RUNNABLE, *(pytest.param(name, marks=marks) for name, marks in _REMOTE.items())]


@pytest.fixture(scope="session", params=_BUILDS)
def library(request):
    """torch.ops.backend_plugin on one instruction set, or a remote likeness of it."""
    build, _, isa = request.param.rpartition("-")
    if not build:
        yield request.param, torch.ops.backend_plugin
        return
    if build == "qemu":
        require_tool("aarch64-linux-gnu-g++")
        emulator = [require_tool("qemu-aarch64"), "-cpu", ARM_CPUS[isa]]
        command = [*emulator, build_runner("aarch64", f"run_{isa}")]
    else:
        command = [build_runner(build, f"run_{isa}")]
    remote = RemoteLibrary(command)
    yield None, remote
    remote.close()


@pytest.fixture
def native(library):
    isa, ops = library
    before, threads = _EXTENSION.selected_isa(), torch.get_num_threads()
    _EXTENSION.select_isa(isa or before)
    yield ops
    _EXTENSION.select_isa(before)
    torch.set_num_threads(threads)


@pytest.fixture
def ops(native):
    return CpuOps(native)


@pytest.fixture(scope="session")
def reference():
    return ReferenceOps(torch.device("cpu"))

"""Finding the stack, choosing a chip, sizing the cache, and the conformance suite."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from backend_plugin.compat.patching import patch_is_active
from backend_plugin.core.errors import PluginError
from backend_plugin.devices.npu import vendor
from backend_plugin.devices.npu.placement import chip_index
from tests.npu.serving import AS_SHIPPED, LENIENT_CANN, OLD_CANN, PLATFORM
from tests.npu.stand_in import pretend_chip
from tests.support.conformance import conformance_failures


@pytest.mark.parametrize("stack", [OLD_CANN, LENIENT_CANN], ids=["8.2", "9.0"])
def test_the_conformance_suite_passes(start, stack):
    device, _ = start(**stack)
    assert conformance_failures(device) == {}


@pytest.mark.parametrize(
    ("cann", "compressed"),
    [("8.2.RC1", False), ("8.3.RC1.alpha001", True), ("8.10.0", True), ("10.0.0", True)],
)
def test_cann_is_compared_as_a_version(start, cann, compressed):
    start(cann=cann)
    assert patch_is_active("compressed_splitfuse_mask") == compressed


@pytest.mark.parametrize(
    ("stack", "chips", "cause"),
    [
        ({}, 0, "finds no NPU"),
        ({"cann": "not known"}, 1, "cannot tell CANN's version"),
        ({"chip": "Ascend310P3"}, 1, "Ascend310P3"),
        ({"chip": "Ascend910B"}, 1, "Atlas A2"),
    ],
)
def test_an_unusable_stack_is_refused(stack, chips, cause):
    with pretend_chip(**stack) as runtime:
        runtime.chips = chips
        with pytest.raises(PluginError, match=cause):
            PLATFORM.create_device()


def test_doctor_diagnoses_the_real_wheel_without_cann():
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("ASCEND_", "LD_LIBRARY"))}
    command = [Path(sys.executable).with_name("backend-plugin"), "doctor", "--json"]
    doctor = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert doctor.returncode == 1
    problems = " ".join(json.loads(doctor.stdout)["problems"])
    assert "torch_npu cannot be imported" in problems
    assert "set_env.sh" in problems


def test_a_chip_is_detected_unless_it_is_hidden(monkeypatch, tmp_path):
    monkeypatch.setattr(vendor, "_DEVICE_FILES", tmp_path)
    (tmp_path / "davinci_manager").touch()
    assert not vendor.detect()
    (tmp_path / "davinci3").touch()
    assert vendor.detect()
    monkeypatch.setenv(vendor.VISIBLE_DEVICES, "")
    assert not vendor.detect()


def test_the_platform_names_a_backend_that_torch_npu_registers():
    from torch.distributed import Backend

    assert "npu" in Backend.backend_capability[AS_SHIPPED["dist_backend"]]


def test_a_rank_gets_its_chip(monkeypatch):
    assert [chip_index(rank, 2, None, 2) for rank in (0, 1)] == [0, 1]
    monkeypatch.setenv(vendor.VISIBLE_DEVICES, "4,6")
    assert chip_index(0, 1, [6], 2) == 1
    for arguments, cause in [
        ((2, 4, None, 2), "only 2 can be seen"),
        ((0, 1, [5], 2), "hides it"),
        ((1, 2, [4], 2), "has no NPU among"),
        ((0, 2, [6, 4], 2), "rank 0 on NPU 1"),
    ]:
        with pytest.raises(PluginError, match=cause):
            chip_index(*arguments)


def test_memory_outside_torch_and_the_largest_step_are_not_free(start):
    device, runtime = start()
    with pytest.raises(RuntimeError, match="Only a worker"):
        PLATFORM.get_device_total_memory()
    device.start(1)
    assert PLATFORM.get_device_total_memory() == runtime.total
    runtime.outside_torch, device.step_bytes = 300, 20
    memory = device.memory()
    assert (memory.free, memory.own) == (runtime.total - 320, 320)


def test_another_thread_waits_for_a_fence_on_the_ranks_chip(start):
    device, runtime = start()
    device.choose_chip(1)
    wait = device.fence()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(wait).result()
    assert runtime.log == [("record", 1), ("wait", 1)]

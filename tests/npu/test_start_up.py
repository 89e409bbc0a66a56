"""Finding the stack, choosing a chip, sizing the cache, `doctor` and `selftest`."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from backend_plugin.compat.patching import patch_is_active
from backend_plugin.core.errors import PluginError
from backend_plugin.devices.npu import vendor
from backend_plugin.devices.npu.placement import chip_index
from tests.npu.pretend_cann import runtime
from tests.npu.serving import OLD_CANN, PLATFORM, cann
from tests.support.conformance import conformance_failures
from tests.support.distributions import environment_with, install


def report_of(command, environment=None):
    program = Path(sys.executable).with_name("backend-plugin")
    run = subprocess.run([program, command, "--json"], env=environment, capture_output=True)
    return run.returncode, json.loads(run.stdout)


def test_selftest_checks_every_op_and_a_whole_model():
    status, report = report_of("selftest")
    assert [result for result in report["results"] if result["verdict"] != "passed"] == []
    assert (status, report["problems"]) == (0, [])
    assert report["results"][-1]["case"] == "a tiny Qwen3-MoE, in graphs, async"
    assert report["device"]["failed_trials"] == "recurrent_delta"
    assert not any("without graphs" in warning for warning in report["warnings"])


def test_the_conformance_suite_passes_before_cann_8_3(start):
    device, _ = start(**OLD_CANN)
    assert conformance_failures(device) == {}


@pytest.mark.parametrize(
    ("version", "compressed"),
    [("8.2.RC1", False), ("8.3.RC1.alpha001", True), ("8.10.0", True), ("10.0.0", True)],
)
def test_cann_is_compared_as_a_version(start, version, compressed):
    start(cann=version)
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
    with (
        cann(**stack),
        mock.patch.object(torch.npu, "device_count", return_value=chips),
        pytest.raises(PluginError, match=cause),
    ):
        PLATFORM.create_device()


def test_doctor_diagnoses_the_real_wheel_without_cann():
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("ASCEND_", "LD_LIBRARY"))}
    status, report = report_of("doctor", bare)
    assert status == 1
    assert "torch_npu cannot be imported" in " ".join(report["problems"])
    assert "set_env.sh" in " ".join(report["problems"])


def test_doctor_names_the_vendors_own_plugin_and_its_cure_works(tmp_path):
    points = {"vllm.platform_plugins": {"ascend": "theirs:register"}}
    install(tmp_path, "vllm-ascend", points, {"theirs.py": "def register(): return 'theirs.Npu'"})
    status, report = report_of("doctor", environment_with(tmp_path))
    assert status == 1
    assert "Set VLLM_PLUGINS=backend_plugin, or uninstall vllm-ascend." in report["problems"][0]
    status, report = report_of("doctor", environment_with(tmp_path, VLLM_PLUGINS="backend_plugin"))
    assert (status, report["problems"]) == (0, [])


def test_doctor_names_a_torchvision_for_another_torch(tmp_path):
    fault = "raise RuntimeError('operator torchvision::nms does not exist')"
    install(tmp_path, "torchvision", {}, {"torchvision/__init__.py": fault})
    status, report = report_of("doctor", environment_with(tmp_path))
    assert status == 1
    assert "torchvision 1.0 does not load beside torch 2.13" in report["problems"][0]


def test_a_torch_that_pip_has_replaced_is_named_with_the_cure(monkeypatch):
    monkeypatch.setattr(vendor.metadata, "version", {"torch": "2.14.0", "torch_npu": "2.13.0"}.get)
    (problem,) = vendor.diagnose()
    assert "built for torch 2.13, and this is torch 2.14" in problem
    assert "--torch-backend cpu 'torch==2.13.*'" in problem


def test_a_users_own_allocator_setting_is_left_alone():
    start = (
        "from backend_plugin.devices.npu.device import NpuDevice; import torch\n"
        "NpuDevice(); torch.ones(1).npu()"
    )
    own = {**os.environ, "PYTORCH_ALLOC_CONF": "max_split_size_mb:256"}
    own.pop("PYTORCH_NPU_ALLOC_CONF", None)
    run = subprocess.run([sys.executable, "-c", start], env=own, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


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

    assert "npu" in Backend.backend_capability[PLATFORM.dist_backend]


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


def test_only_a_worker_may_ask_for_the_memory():
    with (
        mock.patch.object(PLATFORM, "plugin_device", return_value=PLATFORM.create_device()),
        pytest.raises(RuntimeError, match="Only a worker"),
    ):
        PLATFORM.get_device_total_memory()


def test_memory_outside_torch_and_the_largest_step_are_not_free(start):
    device, _ = start()
    assert PLATFORM.get_device_total_memory() == runtime.capacity.value
    before, outside, device.step_bytes = device.memory(), 2**31, 20
    runtime.used.value += outside  # as HCCL's buffers take
    try:
        after = device.memory()
    finally:
        runtime.used.value -= outside
    assert after.free == before.free - outside - 20
    assert after.own >= outside + 20


def test_a_steps_peak_is_read_from_the_real_allocator(start):
    device, _ = start()
    assert 2**22 <= device.peak_bytes(lambda: torch.empty(2**20, device="npu")) < 2**23


def test_another_thread_waits_for_a_fence_on_the_ranks_chip(start):
    device, _ = start()
    device.choose_chip(1)
    try:
        wait = device.fence()
        with ThreadPoolExecutor(1) as pool, runtime.counting() as counts:
            assert pool.submit(lambda: wait() or torch.npu.current_device()).result() == 1
    finally:
        torch.npu.set_device(0)
    assert counts.waits == 1

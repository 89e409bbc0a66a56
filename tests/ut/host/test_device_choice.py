import os

import pytest
import torch
from vllm import platforms
from vllm.utils.import_utils import import_pynvml

import backend_plugin
from backend_plugin.core.errors import PluginError
from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.host.startup import detection
from tests.support.cgroups import write_files

CPU = "backend_plugin.devices.cpu.platform.CpuPlatform"


@pytest.fixture
def detectors(monkeypatch):
    """Stands in for the hardware that vLLM's own detectors look for."""
    monkeypatch.delenv("BACKEND_PLUGIN_DEVICE", raising=False)
    for name in platforms.builtin_platform_plugins:
        monkeypatch.setitem(platforms.builtin_platform_plugins, name, lambda: None)
    return platforms.builtin_platform_plugins


def test_we_step_aside_for_a_gpu_unless_asked_for(detectors, monkeypatch):
    detectors["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    assert backend_plugin.select_platform() is None
    monkeypatch.setenv("BACKEND_PLUGIN_DEVICE", "CPU")
    assert backend_plugin.select_platform() == CPU


def test_we_serve_beside_a_broken_driver_and_vllms_cpu_build(detectors):
    detectors["cuda"] = lambda: 1 / 0
    detectors["cpu"] = lambda: "vllm.platforms.cpu.CpuPlatform"
    assert backend_plugin.select_platform() == CPU


@pytest.mark.parametrize(
    ("error", "has_card", "stops"),
    [
        ("LIB_RM_VERSION_MISMATCH", False, True),
        ("NO_PERMISSION", False, True),
        ("UNKNOWN", False, True),
        ("DRIVER_NOT_LOADED", True, True),
        ("DRIVER_NOT_LOADED", False, False),
        ("LIBRARY_NOT_FOUND", True, False),  # a pod without a GPU, on a node that has one
    ],
)
def test_a_broken_gpu_is_not_taken_for_none(
    detectors, monkeypatch, tmp_path, error, has_card, stops
):
    nvml = import_pynvml()

    def fail():
        raise nvml.NVMLError(getattr(nvml, f"NVML_ERROR_{error}"))

    monkeypatch.setattr(nvml, "nvmlInit", fail)
    detectors["cuda"] = platforms.cuda_platform_plugin
    vendor = "0x10de" if has_card else "0x1a03"
    write_files(tmp_path, {"0000:01:00.0/vendor": vendor, "0000:01:00.0/class": "0x030200"})
    monkeypatch.setattr(detection, "_PCI_DEVICES", tmp_path)
    if stops:
        with pytest.raises(PluginError, match=r"NVML says: .*BACKEND_PLUGIN_DEVICE=cpu"):
            backend_plugin.activate()
        monkeypatch.setenv("BACKEND_PLUGIN_DEVICE", "cpu")
    assert backend_plugin.select_platform() == CPU


def test_threads_follow_the_option_then_the_variable_then_the_mask(monkeypatch):
    device, mask, before = CpuDevice(), os.sched_getaffinity(0), torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "3,1")
    assert (device.choose_threads(1), device.choose_threads()) == (1, 3)
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    with pytest.raises(PluginError, match="OMP_NUM_THREADS"):
        device.choose_threads()
    monkeypatch.delenv("OMP_NUM_THREADS")
    try:
        for cpus in (sorted(mask)[:1], sorted(mask)[:2]):
            os.sched_setaffinity(0, cpus)
            device.start(threads=None)
            assert torch.get_num_threads() == len(cpus)
    finally:
        os.sched_setaffinity(0, mask)
        torch.set_num_threads(before)

"""Each case has a process of its own, because malloc's settings cannot be undone."""

import os
import subprocess
import sys

import pytest

FREE_A_TENSOR = """
import psutil, torch
from backend_plugin.devices.cpu.device import CpuDevice

CpuDevice().finish_loading()
before = psutil.Process().memory_info().rss
torch.ones(256 * 2**20, dtype=torch.int8)
print((psutil.Process().memory_info().rss - before) // 2**20)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("switch", "kept_mib"), [("", 256), ("0", 0)])
def test_a_freed_tensor_stays_resident_unless_that_is_switched_off(switch, kept_mib):
    environment = {**os.environ, "BACKEND_PLUGIN_KEEP_FREED_MEMORY": switch}
    printed = subprocess.check_output([sys.executable, "-c", FREE_A_TENSOR], env=environment)
    assert int(printed) == pytest.approx(kept_mib, abs=32)

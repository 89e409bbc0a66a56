"""Naming an accelerator whose software is absent."""

import os
import subprocess
import sys

import pytest

START = "from vllm.plugins import load_general_plugins; load_general_plugins()"


@pytest.mark.parametrize(
    ("device", "package", "way_out"),
    [("npu", "torch_npu", "docs ascend"), ("hpu", "habana_frameworks", "Intel's installer")],
)
def test_start_up_stops_and_says_how_to_get_it(device, package, way_out):
    environment = {**os.environ, "BACKEND_PLUGIN_DEVICE": device}
    run = subprocess.run(
        [sys.executable, "-c", START], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 1
    cause = run.stderr.splitlines()[-1]
    assert f"needs {package}" in cause
    assert way_out in cause

"""The command, where a vendor's package breaks `import torch` or a kernel ends the process."""

import json
import subprocess
import sys

import pytest

from backend_plugin.devices.catalog import ENTRY_POINT_GROUP
from tests.support.distributions import environment_with, install

COMMAND = "import sys; from backend_plugin.cli.main import main; sys.exit(main())"
TOKEN = "correct-horse-battery"

ENTRY = """
import os
from backend_plugin.devices.catalog import DeviceEntry

def diagnose():
    return [f"ACME_HOME is not among {os.environ['BACKEND_PLUGIN_TRANSFER_TOKEN']}."]

ENTRY = DeviceEntry("acme", "torch_acme.Platform", lambda: True, diagnose)
"""
RAISES = """
import os
raise ImportError(f"libacme.so is missing, given {os.environ['BACKEND_PLUGIN_TRANSFER_TOKEN']}")
"""
ABORTS = """
import os, resource, sys
print("Duplicate allocator, given", os.environ["BACKEND_PLUGIN_TRANSFER_TOKEN"], flush=True)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.abort()
"""


def run(folder, *arguments, script=COMMAND):
    env = environment_with(
        folder, BACKEND_PLUGIN_TRANSFER_TOKEN=TOKEN, TORCH_DEVICE_BACKEND_AUTOLOAD="1"
    )
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    assert TOKEN not in done.stdout + done.stderr
    return done


def install_vendor(folder, source):
    points = {
        "torch.backends": {"acme": "torch_acme:load"},
        ENTRY_POINT_GROUP: {"acme": "acme_entry:ENTRY"},
    }
    install(folder, "torch-acme", points, {"torch_acme.py": source, "acme_entry.py": ENTRY})


@pytest.mark.parametrize(
    ("source", "causes"),
    [
        (RAISES, ["Caused by ImportError: libacme.so is missing, given [hidden]"]),
        (ABORTS, ["the process died: Aborted", "Duplicate allocator, given [hidden]"]),
    ],
    ids=["raises", "aborts"],
)
def test_doctor_names_the_package_that_breaks_torch(tmp_path, source, causes):
    install_vendor(tmp_path, source)
    done = run(tmp_path, "doctor", "--json")
    report = json.loads(done.stdout)
    failure, blame, diagnosis = report["problems"]
    assert done.returncode == 1
    assert report["versions"]["torch-acme"] == "1.0"
    assert all(text in failure for text in ["While importing torch", *causes])
    assert all(text in blame for text in ["torch-acme", "TORCH_DEVICE_BACKEND_AUTOLOAD=0"])
    assert diagnosis == "ACME_HOME is not among [hidden]."


def test_a_vendor_is_not_blamed_for_a_torch_that_is_broken_without_it(tmp_path):
    install_vendor(tmp_path, "def load(): pass")
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so is truncated')")
    done = run(tmp_path, "doctor")
    assert "Problem: While importing torch: OSError: libtorch.so is truncated." in done.stdout
    assert "AUTOLOAD" not in done.stdout
    assert done.stdout.endswith("Serving would fail.\n")


def test_selftest_fails_when_no_case_can_run(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(0)")
    done = run(tmp_path, "selftest", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], report["results"]) == (1, False, [])
    assert "backend-plugin doctor" in report["problems"][-1]


# The reference device with three bad kernels, and without the time that vLLM takes to load.
FAULTY_DEVICE = """
import os, signal, types
from backend_plugin.cli import installation

def load_platform(report):
    yield "loading"
    import torch
    from backend_plugin.core.log import warn_once
    from backend_plugin.devices.reference.device import ReferenceDevice

    device = ReferenceDevice(torch.device("cpu"))
    device.ops.rotary_embedding = lambda *_: warn_once("Rotation is off.")
    device.ops.gated_activation = lambda *_: 1 / 0
    device.ops.linear = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return types.SimpleNamespace(plugin_device=lambda: device)

installation.load_platform = load_platform
"""


def test_selftest_keeps_its_table_when_a_kernel_ends_the_process(tmp_path):
    done = run(tmp_path, "selftest", script=FAULTY_DEVICE + COMMAND)
    lines = done.stdout.splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]
    rows = {(op, case): cells for op, case, *cells in table}
    assert done.returncode == 1
    assert rows["Op", "Case"] == ["bfloat16", "float16", "float32", "Verdict"]
    assert rows["rms_norm", "plain"] == ["0", "0", "0", "ok"]
    assert rows["rotary_embedding", "NeoX, head 128"][0].endswith(" > 0.06")
    assert rows["gated_activation", "SILU"] == ["failed", "failed", "failed", "FAILED"]
    assert rows["linear", "1 token"] == ["failed", "", "", "FAILED"]
    assert rows["causal mask", "decode"] == ["", "", "", "not run"]
    for line in (
        "Failed: gated_activation (SILU) in float16: raised ZeroDivisionError: division by zero",
        "Warning: Rotation is off.",
        "Problem: While testing linear (1 token) in bfloat16, the process died: Killed.",
    ):
        assert line in lines


def test_the_command_starts_without_torch_or_vllm(tmp_path):
    for name in ("torch", "vllm"):
        (tmp_path / f"{name}.py").write_text("import os; os._exit(9)")
    done = run(tmp_path, "--help")
    assert done.returncode == 0
    assert "selftest" in done.stdout

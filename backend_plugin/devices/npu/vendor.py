"""Finds, checks and imports torch_npu. Only `load` imports it, or torch."""

import os
import subprocess
import sys
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from backend_plugin.core.errors import PluginError

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"

_DEVICE_FILES = Path("/dev")
_IMPORT_SECONDS = 120
_LOAD_CANN = "Install CANN, and source its set_env.sh in the shell that starts the server."
_INSTALL = "`backend-plugin docs ascend` has install steps that leave torch alone."
_WITHOUT_NPU = "To serve without an NPU, uninstall torch-npu."


def detect() -> bool:
    """Whether torch_npu is installed and the driver shows a chip that is not hidden from us."""
    return (
        os.environ.get(VISIBLE_DEVICES) != ""
        and any(_DEVICE_FILES.glob("davinci[0-9]*"))
        and _is_installed()
    )


def diagnose() -> list[str]:
    """What is wrong with an installed torch_npu. A child process tries the risky import."""
    if not _is_installed():
        return []
    if problems := _torch_problems():
        return problems
    try:
        child = subprocess.run(
            [sys.executable, "-c", "import torch_npu"],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return [
            f"`import torch_npu` did not finish in {_IMPORT_SECONDS} s. "
            "Check the driver with `npu-smi info`."
        ]
    if child.returncode == 0:
        return []
    # In a chain of exceptions, the first is the cause. Only their last lines are not indented.
    lines = [line for line in child.stderr.splitlines() if line[:1].strip()]
    errors = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
    return [_import_problem(errors[0] if errors else f"exit status {child.returncode}")]


@cache
def load() -> Any:
    """The torch_npu module."""
    if not _is_installed():
        raise PluginError(
            "The npu device needs torch_npu, which is not installed. Install CANN, a CPU build "
            f"of torch, and the torch-npu of the same version. {_INSTALL}"
        )
    # Beside the wrong torch, the import can abort the process.
    if problems := _torch_problems():
        raise PluginError(" ".join(problems))
    try:
        return import_module("torch_npu")
    except Exception as error:
        raise PluginError(_import_problem(f"{type(error).__name__}: {error}")) from error


def _is_installed() -> bool:
    return find_spec("torch_npu") is not None


def _import_problem(cause: str) -> str:
    return (
        f"torch_npu cannot be imported ({cause.strip().rstrip('.')}), which also breaks "
        f"`import torch`. {_LOAD_CANN} {_WITHOUT_NPU}"
    )


def _torch_problems() -> list[str]:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return ["torch_npu needs torch, which is not installed. Install its CPU build."]
    libraries = Path(torch.origin).with_name("lib")
    ours, theirs = _series("torch_npu"), _series("torch")
    faults = []
    if any((libraries / f"libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip", "xpu")):
        faults.append("torch_npu needs a CPU build of torch, and this one is built for a GPU.")
    if ours and theirs and ours != theirs:
        faults.append(f"torch_npu {ours} is built for torch {ours}, and this is torch {theirs}.")
    # The usual cause is that pip has followed vLLM's pin, so it is torch that should change.
    wanted = f"'torch=={ours or theirs}.*'"
    cure = f"Run `python -m uv pip install --reinstall-package torch --torch-backend cpu {wanted}`."
    return [" ".join([*faults, cure, _INSTALL, _WITHOUT_NPU])] if faults else []


def _series(distribution: str) -> str | None:
    """Such as "2.13". None for a source tree on the path, which has no metadata."""
    try:
        return ".".join(metadata.version(distribution).split(".")[:2])
    except metadata.PackageNotFoundError:
        return None

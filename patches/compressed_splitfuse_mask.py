"""Selects the form of mask that host/step/masks.py builds for a mixed step."""

import re
import sys

from backend_plugin.core.gates import Component, Gate
from backend_plugin.core.patch import Patch


def _cann_version() -> str:
    """Importing torch_npu sets it, to text like "8.3.RC1.alpha001", or else to "not known"."""
    text = getattr(sys.modules.get("torch.version"), "cann", None) or ""
    release = re.match(r"\d+\.\d+", text)
    return release[0] if release else ""


PATCH = Patch(
    name="compressed_splitfuse_mask",
    reason=(
        "A step that mixes prefill, decode and EAGLE3 verification needs a mask with a row for "
        "each token. From CANN 8.3, Ascend's kernels take one fixed triangle instead."
    ),
    upstream="https://github.com/vllm-project/vllm-ascend/pull/4544",
    gate=Gate("CANN is loaded", lambda _: bool(_cann_version()))
    & Component("CANN", lambda _: _cann_version()).at_least("8.3"),
)

"""Selects the form of mask that host/masks.py builds for a mixed step."""

import sys

from backend_plugin.core.gates import Component, Gate
from backend_plugin.core.patch import Patch


def _cann_version() -> str:
    """Importing torch_npu sets this. Elsewhere there is none."""
    return getattr(sys.modules.get("torch.version"), "cann", None) or ""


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

"""Moves torch's own layers to the device's ops. host/layers/torch_layers.py changes their class."""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="torch_layers_on_device",
    reason=(
        "vLLM's models take LayerNorm, Whisper's convolutions and embedding, and the heads of "
        "pooling models straight from torch, so no hook of vLLM's can replace them."
    ),
    remove_when="vLLM builds those layers as custom ops or pluggable layers.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/models/bert.py",
    gate=ALWAYS,
    late_targets=("<each such layer>.__class__",),
)

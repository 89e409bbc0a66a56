"""Answers an encoder's question about the GPU's memory. host/media/encoder.py rebinds it."""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="encoder_memory_query",
    reason=(
        "Gemma 4's image encoder asks torch for the accelerator's free memory, to decide how many "
        "frames it encodes at once. On a machine without an accelerator, that raises an error."
    ),
    remove_when="vLLM's Gemma 4 asks the platform for its memory.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/models/gemma4_mm.py"
    ),
    gate=ALWAYS,
    late_targets=("torch.accelerator:get_memory_info",),
)

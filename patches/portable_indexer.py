"""Gives DeepSeek-V3.2 and GLM-5 our indexer. host/layers/indexer.py rebinds the class."""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="portable_indexer",
    reason=(
        "vLLM's indexer for sparse attention rounds its queries with a GPU kernel, and asks for a "
        "cache in that kernel's layout, before it reaches the one layer that a plugin can replace."
    ),
    remove_when="vLLM's Indexer is a pluggable layer.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/models/"
        "deepseek_v2.py"
    ),
    gate=ALWAYS,
    late_targets=("vllm.model_executor.models.deepseek_v2:Indexer",),
)

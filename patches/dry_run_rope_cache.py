"""Keeps `doctor`'s model out of vLLM's RoPE cache. host/startup/dry_run.py rebinds the cache."""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="dry_run_rope_cache",
    reason=(
        "vLLM shares rotary embeddings between all the models of a process. `doctor` builds its "
        "model on the meta device, and a model built afterwards would get tables without data."
    ),
    remove_when="the key of vLLM's cache includes the device.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/layers/"
        "rotary_embedding/__init__.py"
    ),
    gate=ALWAYS,
    late_targets=("vllm.model_executor.layers.rotary_embedding:_ROPE_DICT",),
)

"""Checks a model and its checkpoint as vLLM loads them.

host/model/loading.py wraps the loader's method, and host/model/accounting/reading.py the model's.
"""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="checked_weight_loading",
    reason=(
        "vLLM's loader builds a model and reads its weights in one call. We must check in between "
        "that the weights fit in memory, and see each tensor to find those that are missing or do "
        "not fit their parameter."
    ),
    remove_when="a loader has hooks before it reads the weights and for each tensor that it reads.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/model_loader/"
        "base_loader.py"
    ),
    gate=ALWAYS,
    late_targets=(
        "vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_weights",
        "<the model being loaded>.load_weights",
    ),
)

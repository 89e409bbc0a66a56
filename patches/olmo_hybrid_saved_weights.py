"""Lets OLMo-Hybrid load what transformers saves. host/layers/olmo_hybrid.py rebinds the method."""

from backend_plugin.compat.versions import VLLM
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="olmo_hybrid_saved_weights",
    reason=(
        "transformers saves two of OLMo-Hybrid's norms under names that vLLM does not know, and "
        "cuts its convolution into equal thirds although the values are wider than the keys."
    ),
    remove_when="vLLM loads an OLMo-Hybrid checkpoint that transformers has saved.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/models/"
        "olmo_hybrid.py"
    ),
    gate=VLLM.at_least("0.35"),
    late_targets=("vllm.model_executor.models.olmo_hybrid:OlmoHybridModel.load_weights",),
)

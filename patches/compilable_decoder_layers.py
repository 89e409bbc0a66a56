"""Lets a device compile decoder layers. host/model/decoder_layers.py rebinds their methods."""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="compilable_decoder_layers",
    reason=(
        "vLLM's layers look up their attention metadata by layer name, so torch.compile would make "
        "a graph for each layer. On a device with static shapes, we wrap each decoder layer and "
        "hand it the metadata, so that all layers share their graphs. For the same reason, we "
        "call a layer's experts directly, and not through the custom op that finds them by name."
    ),
    remove_when="vLLM's attention layers can be compiled without their names entering the graph.",
    upstream=(
        "https://github.com/vllm-project/vllm/tree/v0.35.0/vllm/model_executor/layers/attention"
    ),
    gate=ALWAYS,
    late_targets=(
        "<each decoder layer>.forward",
        "<each layer with a cache or with experts>.__class__",
        "<each layer with experts>._forward_entry",
    ),
)

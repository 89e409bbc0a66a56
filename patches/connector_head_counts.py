"""Selects where host/cache/planner.py finds each layer's own spec in a cache group."""

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="connector_head_counts",
    reason=(
        "The KV connector takes each layer's head count from its own spec, since a drafter's can "
        "differ within a group. Groups list one spec per layer here. They used to hold one for "
        "all, with the layers' own inside it only where they differed."
    ),
    upstream="https://github.com/vllm-project/vllm-ascend/pull/11887",
    gate=symbol_exists("vllm.v1.kv_cache_interface:KVCacheLayerConfig"),
)

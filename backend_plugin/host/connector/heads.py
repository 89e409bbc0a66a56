"""How many KV heads a layer has on all ranks together. No count is ever assumed."""

from typing import Any

from vllm.v1.kv_cache_interface import MLAAttentionSpec

from backend_plugin.core.errors import PluginError


def total_kv_heads(name: str, spec: Any, architecture: Any, ranks: int) -> int:
    """`spec` is the layer's own, and `architecture` is vLLM's reading of its model's config.

    A rank's spec cannot tell one head of several from a copy of the only one. The config can, but
    vLLM takes the query heads where it finds no key that it knows. So the two must agree.
    """
    if isinstance(spec, MLAAttentionSpec):
        return 1  # every rank holds the whole latent, whatever the config says
    held, total = spec.num_kv_heads, architecture.total_num_kv_heads
    if ranks == 1:
        return held
    if total and (total == held * ranks or (held == 1 and ranks % total == 0)):
        return total
    raise PluginError(
        f"The KV connector cannot tell how many KV heads {name} has: each of {ranks} ranks holds "
        f"{held}, but vLLM reads {total} from the model's config. Set num_key_value_heads with "
        "--hf-overrides, or run without tensor parallelism."
    )

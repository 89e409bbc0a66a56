"""How many KV heads a layer has on all ranks together. No count is ever assumed."""

from vllm.config.model_arch import ModelArchitectureConfig
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from backend_plugin.core.errors import PluginError


def total_kv_heads(
    name: str, spec: AttentionSpec, architecture: ModelArchitectureConfig, ranks: int
) -> int:
    """`spec` is the layer's own, and `architecture` is vLLM's reading of its model's config.

    A spec with one head is ambiguous: each rank may hold a different head, or several may hold
    copies of the same one. The config settles that, but cannot be trusted alone, because vLLM falls
    back to the number of query heads when it finds no field that it knows. So the two must agree.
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

"""Tiny models whose heads, latents and groups have the sizes that the vendor's ops take."""

from tests.support.checkpoints import tiny_model_for_one_test
from tests.support.tiny_models import tiny_model

_GENTLE = {"initializer_range": 0.1}
MODELS = {
    "qwen3": {"head_dim": 128},
    "qwen3-moe": {"head_dim": 128, "num_experts": 16},
    "gemma3": {"head_dim": 256, "query_pre_attn_scalar": 256},
    "qwen3-next": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "deepseek-v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_routed_experts": 16},
    "gpt-oss": {"head_dim": 64},
}


def chip_model(name, **changes):
    if name == "glm4":
        return tiny_model_for_one_test(name, head_dim=128, **_GENTLE)
    fields = {**_GENTLE, **MODELS[name], **changes}
    return tiny_model(name, **{key: _hashable(value) for key, value in fields.items()})


class _Names(list):
    """transformers wants a list. `tiny_model` hashes its arguments, and names a folder by them."""

    def __hash__(self):
        return hash(tuple(self))

    def __str__(self):
        return "".join(name[0] for name in self)


def _hashable(value):
    return _Names(value) if isinstance(value, list) else value

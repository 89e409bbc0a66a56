"""Translates a GGUF file's metadata into the config that transformers would have for the model."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.gguf.file import Header
from backend_plugin.host.quantization.fields import (
    HARMLESS,
    OFF,
    Field,
    field_problems,
    one_of,
    refuse_problems,
    shown,
)

# Llama 3.1 and later store a divisor for each frequency of RoPE in this tensor.
ROPE_DIVISORS = "rope_freqs.weight"
MOST_LAYERS = 1024

_COUNT = Field(lambda value: type(value) is int and 0 < value <= 2**31)
_NUMBER = Field(lambda value: type(value) in (int, float) and 0 < value < math.inf)


class _Setting(NamedTuple):
    name: str | None  # in transformers' config, or None if this module's code reads it
    field: Field = _COUNT


_REQUIRED = {
    "attention.head_count": _Setting("num_attention_heads"),
    "attention.layer_norm_rms_epsilon": _Setting("rms_norm_eps", _NUMBER),
    "block_count": _Setting(
        "num_hidden_layers", Field(lambda value: type(value) is int and 0 < value <= MOST_LAYERS)
    ),
    "context_length": _Setting("max_position_embeddings"),
    "embedding_length": _Setting("hidden_size"),
    "feed_forward_length": _Setting("intermediate_size"),
}
_OPTIONAL = {
    "attention.causal": _Setting(None, Field(lambda value: value is True)),
    "attention.head_count_kv": _Setting("num_key_value_heads"),
    "attention.key_length": _Setting("head_dim"),
    "attention.value_length": _Setting(None),
    "expert_count": _Setting(None, OFF),
    "expert_shared_feed_forward_length": _Setting(None, OFF),
    "expert_used_count": _Setting(None, OFF),
    "rope.dimension_count": _Setting(None),
    "rope.freq_base": _Setting(None, _NUMBER),
    "rope.scaling.factor": _Setting(None, _NUMBER),
    "rope.scaling.finetuned": _Setting(None, HARMLESS),
    "rope.scaling.original_context_length": _Setting(None),
    "rope.scaling.type": _Setting(None, Field(one_of("none", "linear", "yarn"))),
    "vocab_size": _Setting(None, HARMLESS),  # The embedding's shape gives it.
}
_EXPERTS_PER_TOKEN = {"expert_used_count": _Setting("num_experts_per_tok")}
_QWEN_EXPERTS = _EXPERTS_PER_TOKEN | {
    "expert_count": _Setting("num_experts"),
    "expert_feed_forward_length": _Setting("moe_intermediate_size"),
}
_WINDOW = {"attention.sliding_window": _Setting("sliding_window")}
_FINAL_CAP = {"final_logit_softcapping": _Setting("final_logit_softcapping", _NUMBER)}
_WINDOW_BASE = {"rope.freq_base_swa": _Setting(None, _NUMBER)}


class _Family(NamedTuple):
    model_type: str
    class_name: str
    required: Mapping[str, _Setting] = {}
    optional: Mapping[str, _Setting] = {}
    fixed: Mapping[str, Any] = {}  # what llama.cpp takes for granted


_FAMILIES = {
    "llama": _Family("llama", "LlamaForCausalLM"),
    "qwen2": _Family("qwen2", "Qwen2ForCausalLM"),
    "qwen2moe": _Family(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        _QWEN_EXPERTS
        | {"expert_shared_feed_forward_length": _Setting("shared_expert_intermediate_size")},
    ),
    "qwen3": _Family("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": _Family(
        "qwen3_moe", "Qwen3MoeForCausalLM", _QWEN_EXPERTS, fixed={"norm_topk_prob": True}
    ),
    "gemma": _Family("gemma", "GemmaForCausalLM", fixed={"hidden_act": "gelu_pytorch_tanh"}),
    "gemma2": _Family(
        "gemma2",
        "Gemma2ForCausalLM",
        optional=_WINDOW
        | _FINAL_CAP
        | {"attn_logit_softcapping": _Setting("attn_logit_softcapping", _NUMBER)},
    ),
    "gemma3": _Family("gemma3_text", "Gemma3ForCausalLM", _WINDOW, _FINAL_CAP | _WINDOW_BASE),
}
# llama.cpp calls this family llama too.
_MIXTRAL = _Family(
    "mixtral",
    "MixtralForCausalLM",
    _EXPERTS_PER_TOKEN | {"expert_count": _Setting("num_local_experts")},
)
# The file does not hold Gemma's attention scale. Only the 27B models, which have these depths, take
# it from the hidden size and not from the head size.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}


def model_config(header: Header, read: Callable[[str], torch.Tensor]) -> dict[str, Any]:
    """`read` returns a tensor of the file by its name."""
    family, given = _family_and_settings(header)
    settings = {**_REQUIRED, **_OPTIONAL, **family.required, **family.optional}
    problems = list(field_problems(given, {key: x.field for key, x in settings.items()}))
    problems += [f"no {key}" for key in (*_REQUIRED, *family.required) if key not in given]
    problems += [f"no {name}" for name in ["token_embd.weight"] if name not in header.tensors]
    refuse_problems("GGUF", problems)

    config = {name: given[key] for key, (name, _) in settings.items() if name and key in given}
    heads = config["num_attention_heads"]
    head_size = config.setdefault("head_dim", config["hidden_size"] // heads)
    refuse_problems("GGUF", list(_related_problems(given, head_size)))
    rope = _rope(given)
    if ROPE_DIVISORS in header.tensors:
        rope = _llama3_rope(rope, read(ROPE_DIVISORS), head_size)
    if family.model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": given.get("rope.freq_base_swa", 1e4)}
        rope = {"full_attention": rope, "sliding_attention": local}
    if family.model_type in _LAYERS_OF_27B:
        is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B[family.model_type]
        config["query_pre_attn_scalar"] = config["hidden_size"] // heads if is_27b else head_size
    if family.model_type == "llama":
        config["attention_bias"] = "blk.0.attn_q.bias" in header.tensors
        config["mlp_bias"] = "blk.0.ffn_up.bias" in header.tensors
    return {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "dtype": "bfloat16",
        "num_key_value_heads": heads,
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        # transformers' defaults are those of one published model.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **family.fixed,
        **config,
    }


def _family_and_settings(header: Header) -> tuple[_Family, dict[str, Any]]:
    name = str(header.metadata.get("general.architecture"))
    if name not in _FAMILIES:
        raise UnsupportedError(
            f"GGUF files of the architecture {shown(name)}",
            f"These work: {', '.join(_FAMILIES)}. For another model, serve its original checkpoint "
            "with --quantization int8 or int4.",
        )
    given = header.own_keys()
    return _MIXTRAL if name == "llama" and given.get("expert_count") else _FAMILIES[name], given


def _related_problems(given: Mapping[str, Any], head_size: int) -> Iterator[str]:
    for key in ("attention.value_length", "rope.dimension_count"):
        if given.get(key, head_size) != head_size:
            yield f"{key} {given[key]} beside heads of size {head_size}"
    if "rope.scaling.factor" not in given and _scaling(given) != "none":
        yield "no rope.scaling.factor"


def _scaling(given: Mapping[str, Any]) -> str:
    return given.get("rope.scaling.type", "linear" if "rope.scaling.factor" in given else "none")


def _rope(given: Mapping[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": given.get("rope.freq_base", 1e4)}
    if (kind := _scaling(given)) != "none":
        rope.update(rope_type=kind, factor=given["rope.scaling.factor"])
    if kind == "yarn":
        trained = given.get("rope.scaling.original_context_length", given["context_length"])
        rope["original_max_position_embeddings"] = trained
    return rope


def _llama3_rope(plain: dict[str, Any], divisors: torch.Tensor, head_size: int) -> dict[str, Any]:
    """vLLM computes the divisors from settings, so find the settings that give the file's."""
    turns_per_token = plain["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size) / math.tau
    factor = divisors.max().item()
    is_usable = plain["rope_type"] == "default" and divisors.shape == turns_per_token.shape
    for trained in (2**power for power in (13, *range(4, 21)) if is_usable):
        # A frequency is kept if it turns 4 times within the trained length, and divided if once.
        kept = ((trained * turns_per_token - 1) / 3).clamp(0, 1)
        if torch.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-3):
            return plain | {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": trained,
            }
    raise UnsupportedError(
        f"a GGUF file whose {ROPE_DIVISORS} is not scaled like Llama 3.1's",
        "Serve the model's original checkpoint.",
    )

"""The architectures that load from a GGUF file, with the keys that each may have."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from backend_plugin.host.gguf import derived
from backend_plugin.host.gguf.rope import proportional_rope
from backend_plugin.host.quantization.fields import HARMLESS, OFF, Field, one_of

MOST_LAYERS = 1024

_COUNT = Field(lambda value: type(value) is int and 0 < value <= 2**31)
_NUMBER = Field(lambda value: type(value) in (int, float) and 0 < value < math.inf)
_COUNT_OR_ZERO = Field(lambda value: type(value) is int and 0 <= value <= 2**31)
_NUMBER_OR_ZERO = Field(lambda value: value == 0 or _NUMBER.accepts(value))
_TRUE = Field(lambda value: value is True)
_FLAGS = Field(lambda value: isinstance(value, list) and all(type(x) is bool for x in value))
_COUNTS = Field(
    lambda value: all(map(_COUNT.accepts, value if isinstance(value, list) else [value]))
)


class Setting(NamedTuple):
    name: str | None  # in transformers' config, or None if code reads it
    field: Field = _COUNT


REQUIRED = {
    "attention.head_count": Setting("num_attention_heads"),
    "attention.layer_norm_rms_epsilon": Setting("rms_norm_eps", _NUMBER),
    "block_count": Setting(
        "num_hidden_layers", Field(lambda value: type(value) is int and 0 < value <= MOST_LAYERS)
    ),
    "context_length": Setting("max_position_embeddings"),
    "embedding_length": Setting("hidden_size"),
    "feed_forward_length": Setting("intermediate_size"),
}
OPTIONAL = {
    "attention.causal": Setting(None, _TRUE),
    "attention.head_count_kv": Setting("num_key_value_heads"),
    "attention.key_length": Setting("head_dim"),
    "attention.value_length": Setting(None),
    "expert_count": Setting(None, OFF),
    "expert_shared_feed_forward_length": Setting(None, OFF),
    "expert_used_count": Setting(None, OFF),
    "rope.dimension_count": Setting(None),
    "rope.freq_base": Setting(None, _NUMBER),
    "rope.scaling.factor": Setting(None, _NUMBER),
    "rope.scaling.finetuned": Setting(None, HARMLESS),
    "rope.scaling.original_context_length": Setting(None),
    "rope.scaling.type": Setting(None, Field(one_of("none", "linear", "yarn"))),
    "vocab_size": Setting(None, HARMLESS),  # The embedding's shape gives it.
}
_EXPERTS_PER_TOKEN = {"expert_used_count": Setting("num_experts_per_tok")}
_QWEN_EXPERTS = _EXPERTS_PER_TOKEN | {
    "expert_count": Setting("num_experts"),
    "expert_feed_forward_length": Setting("moe_intermediate_size"),
}
_SHARED_EXPERT = {"expert_shared_feed_forward_length": Setting("shared_expert_intermediate_size")}
_WINDOW = {"attention.sliding_window": Setting("sliding_window")}
_FINAL_CAP = {"final_logit_softcapping": Setting("final_logit_softcapping", _NUMBER)}
_WINDOW_BASE = {"rope.freq_base_swa": Setting(None, _NUMBER)}
_DELTA_NET = {
    "rope.dimension_count": Setting(None),
    "ssm.conv_kernel": Setting("linear_conv_kernel_dim"),
    "ssm.group_count": Setting("linear_num_key_heads"),
    "ssm.inner_size": Setting(None),
    "ssm.state_size": Setting("linear_key_head_dim"),
    "ssm.time_step_rank": Setting("linear_num_value_heads"),
}
_DELTA_NET_LAYERS = {
    "attention.recurrent_layers": Setting(None, _FLAGS),
    "full_attention_interval": Setting(None),
}
_QWEN35 = _DELTA_NET_LAYERS | {
    # These divide RoPE among the axes of an image. A token of text has one position on all axes.
    **dict.fromkeys(
        (
            "mrope_sections",
            "rope.dimension_sections",
            "rope.mrope_interleaved",
            "rope.mrope_section",
        ),
        Setting(None, HARMLESS),
    ),
    "ssm.v_head_reordered": Setting(None, _TRUE),
}
_ONLY_EXPERTS = {"feed_forward_length": Setting(None, HARMLESS)}  # No layer has a dense MLP.


class Family(NamedTuple):
    model_type: str
    class_name: str
    required: Mapping[str, Setting] = {}
    optional: Mapping[str, Setting] = {}
    fixed: Mapping[str, Any] = {}  # what llama.cpp takes for granted
    derive: Callable[[derived.Source], dict[str, Any]] | None = None
    divided_rope: Callable[..., dict[str, Any]] | None = None  # if it is not like Llama 3.1's


_FLOAT32_STATE = {"mamba_ssm_dtype": "float32"}
_QWEN35_MOE = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    _DELTA_NET | _QWEN_EXPERTS | _SHARED_EXPERT,
    _QWEN35 | _ONLY_EXPERTS,
    _FLOAT32_STATE,
    derived.delta_net,
)
FAMILIES = {
    "llama": Family("llama", "LlamaForCausalLM", derive=derived.llama),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM"),
    "qwen2moe": Family("qwen2_moe", "Qwen2MoeForCausalLM", _QWEN_EXPERTS | _SHARED_EXPERT),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": Family(
        "qwen3_moe", "Qwen3MoeForCausalLM", _QWEN_EXPERTS, fixed={"norm_topk_prob": True}
    ),
    # It computes what Qwen3.5 does. vLLM's own class for it interleaves the rows of two tensors
    # that the file may store in different types, and Qwen3.5's class keeps them apart.
    "qwen3next": _QWEN35_MOE._replace(optional=_DELTA_NET_LAYERS | _ONLY_EXPERTS),
    "qwen35": Family(
        "qwen3_5_text", "Qwen3_5ForCausalLM", _DELTA_NET, _QWEN35, _FLOAT32_STATE, derived.delta_net
    ),
    "qwen35moe": _QWEN35_MOE,
    "gemma": Family("gemma", "GemmaForCausalLM", fixed={"hidden_act": "gelu_pytorch_tanh"}),
    "gemma2": Family(
        "gemma2",
        "Gemma2ForCausalLM",
        optional=_WINDOW
        | _FINAL_CAP
        | {"attn_logit_softcapping": Setting("attn_logit_softcapping", _NUMBER)},
        derive=derived.gemma2,
    ),
    "gemma3": Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        _WINDOW,
        _FINAL_CAP | _WINDOW_BASE,
        derive=derived.gemma3,
    ),
    "gemma4": Family(
        "gemma4_text",
        "Gemma4ForCausalLM",
        {
            **_WINDOW,
            "attention.head_count_kv": Setting(None, _COUNTS),
            "attention.key_length_swa": Setting(None),
            "attention.sliding_window_pattern": Setting(None, _FLAGS),
            "embedding_length_per_layer_input": Setting(
                "hidden_size_per_layer_input", _COUNT_OR_ZERO
            ),
            "feed_forward_length": Setting(None, _COUNTS),
        },
        {
            **_FINAL_CAP,
            **_WINDOW_BASE,
            "attention.shared_kv_layers": Setting("num_kv_shared_layers", _COUNT_OR_ZERO),
            "attention.value_length_swa": Setting(None),
            "expert_count": Setting(None, _COUNT_OR_ZERO),
            "expert_feed_forward_length": Setting(None, _COUNT_OR_ZERO),
            "expert_used_count": Setting(None, _COUNT_OR_ZERO),
            "rope.dimension_count_swa": Setting(None),
        },
        {"num_kv_shared_layers": 0},
        derived.gemma4,
        proportional_rope,
    ),
    "mistral3": Family(
        "mistral",
        "MistralForCausalLM",
        optional={
            "attention.temperature_scale": Setting(None, _NUMBER_OR_ZERO),
            "rope.scaling.yarn_beta_fast": Setting(None, _NUMBER),
            "rope.scaling.yarn_beta_slow": Setting(None, _NUMBER),
            "rope.scaling.yarn_log_multiplier": Setting(None, _NUMBER_OR_ZERO),
        },
        fixed={"sliding_window": None},
        derive=derived.mistral3,
    ),
}
# llama.cpp calls this family llama too.
MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    _EXPERTS_PER_TOKEN | {"expert_count": Setting("num_local_experts")},
)

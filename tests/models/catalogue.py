"""The text architectures in vLLM's registry that transformers also has, and what becomes of each.

A case starts from transformers' default config for its `model_type`, with the sizes in `SMALL`.
The outcomes are those on the newest supported vLLM release.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

# A size applies to every config that has a number in that field.
SMALL = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 512),
    **dict.fromkeys(["hidden_size", "n_embd", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim"], 128),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_attention_heads", "n_head"], 4),
    # Large enough that attention is far from uniform, and a wrong mask shows in the logprobs.
    **dict.fromkeys(["initializer_range", "init_std"], 0.15),
    "ffn_hidden_size": 128,
    "hidden_size_per_layer_input": 16,
    "max_position_embeddings": 1024,
    "num_nextn_predict_layers": 0,
    # Attention
    **dict.fromkeys(["head_dim", "v_head_dim", "qk_nope_head_dim", "query_pre_attn_scalar"], 16),
    **dict.fromkeys(["rotary_dim", "qk_rope_head_dim"], 8),
    **dict.fromkeys(["index_topk", "index_head_dim"], 16),
    "index_n_heads": 32,  # with few, many keys would tie at a score of zero
    "num_key_value_heads": 2,
    "sliding_window": 24,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    # Experts
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    "moe_shared_expert_intermediate_size": 32,
    "moe_intermediate_size": 48,
    "first_k_dense_replace": 1,
    # Recurrent layers
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_head"], 16),
    **dict.fromkeys(["mamba_d_state", "state_size", "ssm_state_size"], 16),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size"], 16),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads": 8,
}


@dataclass(frozen=True)
class Departure:
    """A way in which vLLM's class differs from transformers' on every device."""

    what: str  # it completes "vLLM ..."
    imitate: Callable | None = None  # makes transformers' model do the same


@dataclass(frozen=True)
class Case:
    model_type: str
    config: dict = field(default_factory=dict)  # its fields beyond `SMALL`
    variant: str = ""
    served_config: dict = field(default_factory=dict)  # fields that only vLLM gets to see
    # A pattern in tensors' names, and its published form.
    renamed: tuple[str, str | Callable] | None = None
    text_model: "Case | None" = None  # inside a vision model, of which only the text is served
    departure: Departure | None = None
    refusal: str = ""  # what start-up says that the plugin does not support
    unchecked: str = ""  # why the two cannot be compared
    failure: str = ""  # the error with which vLLM then stops, in `doctor` as at start-up
    in_ci: bool = False

    @property
    def name(self):
        return "-".join(filter(None, [self.model_type, self.variant]))


def _yarn(**more):
    scaling = {"factor": 16.0, "original_max_position_embeddings": 64}
    return {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **scaling, **more}}


def _named(architecture):
    """Published checkpoints name another class than the one that transformers saves."""
    return {"architectures": [architecture]}


def _drop_head_bias(model):
    model.lm_head.bias.data.zero_()


def _drop_layer_embeddings(model):
    model.model.get_per_layer_inputs = lambda _: None


def _round_activation(model):
    for layer in model.model.layers:
        layer.mlp.act_fn.bfloat16()


def _attend_to_raw_input(model):
    first, inputs = model.model.layers[0], []
    first.input_layernorm.register_forward_pre_hook(lambda _, given: inputs.append(given))
    first.self_attn.register_forward_pre_hook(lambda *_: inputs.pop())


def _as_dory_blocks(match):
    """Published checkpoints number a layer's attention and its MLP as two blocks."""
    offset, name = {
        "self_attn": (0, "mixer"),
        "lambda_1": (0, "attn_alpha"),
        "mlp": (1, "mixer"),
        "lambda_2": (1, "mlp_alpha"),
    }[match[2]]
    return f"layers.{2 * int(match[1]) + offset}.{name}"


_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_BIASED_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 64, "block_dim": 64}
_GEMMA4 = {**_ALTERNATING, "global_head_dim": 32, "final_logit_softcapping": 30.0}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
_WIDER_WINDOW = {
    "served_config": {"sliding_window": SMALL["sliding_window"] - 1},
    "departure": Departure("widens the sliding window by one token"),
}

_GEMMA3_TEXT = Case("gemma3_text", _ALTERNATING)
_GEMMA4_TEXT = Case(
    "gemma4_text", {**_GEMMA4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
)
_LLAMA4_TEXT = Case("llama4_text", {"num_experts_per_tok": 1, "attention_chunk_size": 32})
_QWEN3_5_TEXT, _QWEN3_5_MOE_TEXT = Case("qwen3_5_text"), Case("qwen3_5_moe_text")
_MINISTRAL3 = Case(
    "ministral3",
    {
        **_yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1),
        "llama_4_scaling": {"original_max_position_embeddings": 64, "beta": 0.1},
    },
)

_WITH_DEFAULTS = """
    arcee axk1 cwm deepseek_v32 ernie4_5 ernie4_5_moe exaone4 exaone_moe flex_olmo
    gemma gemma2 glm glm4 glm_moe_dsa gpt2 gpt_neox gpt_oss gptj internlm3 iquestcoder jais2
    kolibri1 lfm3 llama mellum minicpm3 mistral mixtral modernbert-decoder olmo olmo2 olmo3
    olmo_hybrid olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next seed_oss smollm3
    stablelm starcoder2 vaultgemma youtu
"""

_OWN_KERNELS = "models that call GPU kernels of their own"

_DENSE = [
    Case("apertus", departure=Departure("computes xIELU in bfloat16", _round_activation)),
    Case("beam", refusal=_OWN_KERNELS),
    Case("bloom", in_ci=True),
    Case("cohere", in_ci=True),
    Case("cohere2", **_WIDER_WINDOW),
    Case(
        "dory",
        {
            "n_input_layers": 2,
            "n_recurrent_layers": 4,
            "n_output_layers": 2,
            "num_hidden_layers": 8,
        },
        renamed=(r"layers\.(\d+)\.(self_attn|lambda_1|mlp|lambda_2)", _as_dory_blocks),
        departure=Departure("does not normalise the first attention's input", _attend_to_raw_input),
    ),
    Case("exaone", served_config=_named("ExaoneForCausalLM")),
    Case("falcon", {"num_kv_heads": 1, "ffn_hidden_size": 256}),
    Case(
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 256},
        "40b",
    ),
    Case("flint", refusal=_OWN_KERNELS),
    _GEMMA3_TEXT,
    Case(
        "gemma3n_text",
        {
            **_ALTERNATING,
            "num_kv_shared_layers": 2,
            "laurel_rank": 8,
            "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
        },
        departure=Departure("leaves out the per-layer embeddings", _drop_layer_embeddings),
    ),
    _GEMMA4_TEXT,
    Case(
        "gemma4_text",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
        "dense",
    ),
    Case("gpt_bigcode", {"num_key_value_heads": 1}),
    Case("granite", _MULTIPLIERS),
    Case("granite_swa", _MULTIPLIERS),
    Case(
        "hrm_text",
        {"num_hidden_layers": 2, "num_layers_per_stack": None},
        refusal="PrefillPrefixLMAttention layers",
        in_ci=True,
    ),
    Case("hunyuan_v1_dense", {"head_dim": 16}),
    Case("hyperclovax", _MULTIPLIERS),
    Case(
        "llama",
        {
            **_yarn(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0),
            "tie_word_embeddings": True,
        },
        "llama3",
    ),
    Case("ministral", {"head_dim": 16}),
    _MINISTRAL3,
    Case("nemotron", {"num_key_value_heads": 2}),
    Case(
        "phi3",
        {
            "original_max_position_embeddings": 512,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.75,
                "short_factor": [1 + pair / 10 for pair in range(6)],
                "long_factor": [1.0 + pair for pair in range(6)],
            },
        },
        "longrope",
        in_ci=True,
    ),
    Case("qwen2", _yarn(), "yarn"),
    Case("qwen3", _yarn(), "yarn"),
]

_WITH_EXPERTS = [
    Case(
        "afmoe",
        {
            "score_func": "sigmoid",
            "route_norm": True,
            "n_group": 1,
            "topk_group": 1,
            "mup_enabled": True,
        },
    ),
    Case("cohere2_moe", **_WIDER_WINDOW),
    Case(
        "deepseek_v2",
        {
            **_yarn(mscale=0.707, mscale_all_dim=0.707),
            "num_experts_per_tok": 2,
            "q_lora_rank": None,
            "n_group": 1,
            "topk_group": 1,
        },
        in_ci=True,
    ),
    Case("deepseek_v3", {**_BIASED_ROUTING, **_yarn(mscale=1.0, mscale_all_dim=1.0)}),
    Case(
        "deepseek_v4",
        {"head_dim": 64, "o_groups": 2, "o_lora_rank": 16, "num_key_value_heads": 1},
        refusal="the sparse attention of DeepseekV4ForCausalLM",
    ),
    Case(
        "gemma4_text",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 48,
        },
        "moe",
    ),
    Case("glm4_moe", {"head_dim": 16, "use_qk_norm": True, "attention_bias": True}, in_ci=True),
    Case("glm4_moe_lite", {"first_k_dense_replace": 1, "topk_method": "noaux_tc"}),
    Case("granitemoe", _MULTIPLIERS),
    Case("granitemoe_swa", _MULTIPLIERS),
    Case("granitemoeshared", _MULTIPLIERS),
    Case("hunyuan_v1_moe", {"head_dim": 16}),
    Case(
        "hy_v3",
        {"expert_hidden_dim": 48, "first_k_dense_replace": 1, "route_norm": True, "qk_norm": True},
    ),
    Case("hy_v4", refusal="the sparse attention of HYV4ForCausalLM"),
    Case(
        "inkling_text",
        {
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 2,
            "swa_head_dim": 16,
            "sliding_window_size": 24,
        },
        refusal=_OWN_KERNELS,
    ),
    Case("laguna", _ALTERNATING),
    _LLAMA4_TEXT,
    Case(
        "longcat_flash",
        {
            "num_layers": 2,
            "zero_expert_num": 4,
            "zero_expert_type": "identity",
            "expert_ffn_hidden_size": 48,
            "mla_scale_q_lora": True,
            "mla_scale_kv_lora": True,
        },
    ),
    Case(
        "mimo_v2_flash",
        {
            **_ALTERNATING,
            **dict.fromkeys(["head_dim", "swa_head_dim"], 48),
            **dict.fromkeys(["v_head_dim", "swa_v_head_dim"], 32),
            **dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads"], 4),
            "hybrid_layer_pattern": [1, 0, 1, 0],
            "moe_layer_freq": [0, 1, 1, 1],
            "layernorm_epsilon": 1e-5,
            "add_swa_attention_sink_bias": True,
            "partial_rotary_factor": 0.334,
            "rope_theta": 5e6,
            "swa_rope_theta": 1e4,
        },
        served_config={"sliding_window_size": SMALL["sliding_window"]},
        departure=Departure("derives a sliding window that is one token narrower"),
    ),
    Case("minicpm5_moe", served_config=_named("MiniCPM5MoEForCausalLM")),
    Case(
        "minimax_m2",
        {
            "rotary_dim": 8,
            "partial_rotary_factor": 0.5,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        },
    ),
    Case(
        "param2moe",
        {"moe_shared_expert_intermediate_size": 96, "score_function": "sigmoid"},
        served_config=_named("Param2MoEForCausalLM"),
        unchecked="vLLM expects the config class that comes with the checkpoint",
        failure="'Param2MoeConfig' object has no attribute 'rope_theta'",
    ),
    Case(
        "phimoe",
        {"attention_bias": True, "lm_head_bias": True},
        served_config=_named("PhiMoEForCausalLM"),
        departure=Departure("leaves out the output head's bias", _drop_head_bias),
    ),
    Case("sarvam_mla", _BIASED_ROUTING, served_config=_named("SarvamMLAForCausalLM")),
    Case("sarvam_moe", served_config=_named("SarvamMoEForCausalLM")),
]

_RECURRENT = [
    Case(
        "falcon_h1", {"mamba_d_ssm": 128, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
    ),
    Case(
        "granitemoehybrid",
        {
            **_MULTIPLIERS,
            "layer_types": ["mamba", "attention"] * 2,
            "position_embedding_type": "nope",
        },
    ),
    Case(
        "granitemoehybrid",
        {
            **_MULTIPLIERS,
            "layer_types": ["attention"] * 4,
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
        },
        "attention",
    ),
    Case(
        "kimi_linear",
        {
            "q_lora_rank": None,
            "first_k_dense_replace": 1,
            "mla_use_nope": True,
            "linear_attn_config": {
                "kda_layers": [1, 3],
                "full_attn_layers": [2, 4],
                "num_heads": 4,
                "head_dim": 16,
                "short_conv_kernel_size": 4,
            },
        },
        renamed=(r"layers\.0\.block_sparse_moe", "layers.0.mlp"),
    ),
    Case("lfm2", _CONVOLUTION),
    Case("lfm2_moe", _CONVOLUTION),
    Case("mamba2", {"num_heads": 8, "n_groups": 1}, in_ci=True),
    # Some releases of transformers clamp each step to time_step_min.
    Case(
        "nemotron_h",
        {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "time_step_min": 1e-7},
    ),
    _QWEN3_5_TEXT,
    _QWEN3_5_MOE_TEXT,
    Case(
        "qwen4_exp_text",
        {
            **dict.fromkeys(["hc_lowrank", "indexer_head_dim", "indexer_budget"], 16),
            "ple_embed_dim": 64,
            "ngram_vocab_size_base": 1000,
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_compress_ratio": 4,
            "output_gate_type": "sigmoid",
        },
        refusal=_OWN_KERNELS,
    ),
    Case(
        "zamba2",
        {
            "layers_block_type": ["mamba", "hybrid"] * 2,
            "num_key_value_heads": 4,
            "time_step_min": 1e-7,
            "use_mamba_kernels": False,
        },
    ),
    Case("zaya", {"num_experts_per_tok": 1, "router_hidden_size": 16}, refusal="ZayaCCA layers"),
]

_WITH_VISION = [
    Case("gemma3", text_model=_GEMMA3_TEXT),
    Case("gemma4", text_model=_GEMMA4_TEXT),
    Case("llama4", text_model=_LLAMA4_TEXT),
    Case("mistral3", text_model=_MINISTRAL3),
    Case("qwen3_5", text_model=_QWEN3_5_TEXT),
    Case("qwen3_5_moe", text_model=_QWEN3_5_MOE_TEXT),
]

CASES = sorted(
    [*map(Case, _WITH_DEFAULTS.split()), *_DENSE, *_WITH_EXPERTS, *_RECURRENT, *_WITH_VISION],
    key=lambda case: case.name,
)

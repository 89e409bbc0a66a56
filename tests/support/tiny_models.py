"""Small models with seeded random weights, for architectures that have no small checkpoint."""

import copy
import re
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from backend_plugin.compat.versions import VLLM, is_open
from tests.support.truth import ASSEMBLED

COMMON = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # Large enough that attention is far from uniform, and a wrong mask shows in the logprobs.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}

# A name's model_type, and how its config differs from the above.
DENSE = {
    "llama": ("llama", {}),
    "llama3-rope": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 1e4,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        },
    ),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", {}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 16,
            "sliding_window": 24,
            "attn_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 16,
            "tie_word_embeddings": True,
        },
    ),
    "falcon-alibi": (
        "falcon",
        {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    ),
}

_GATED_DELTA = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
_SPARSE = {
    **_DEEPSEEK_EXPERTS,
    **_LATENT,
    "first_k_dense_replace": 1,
    # With each recipe's count, no key misses the choice so narrowly that rounding could admit it.
    "index_topk": 24,
    # With few heads, many scores would be exactly zero, and transformers breaks ties at will.
    "index_n_heads": 32,
    "index_head_dim": 16,
}
_SLIDING = {"head_dim": 16, "sliding_window": 24}

HYBRID = {
    "qwen3.5": ("qwen3_5_text", _GATED_DELTA),
    "qwen3-next": (
        "qwen3_next",
        {**_GATED_DELTA, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 32},
    ),
    "olmo-hybrid": (
        "olmo_hybrid",
        {
            **_GATED_DELTA,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 16,
            "linear_allow_neg_eigval": True,
        },
    ),
    "kimi-linear": (
        "kimi_linear",
        {
            **_LATENT,
            "q_lora_rank": None,
            "num_experts": 6,
            "num_experts_per_token": 2,
            "moe_intermediate_size": 48,
            # The published config has these fields, and vLLM reads them.
            "first_k_dense_replace": 1,
            "mla_use_nope": True,
            "linear_attn_config": {
                "kda_layers": [1],
                "full_attn_layers": [2],
                "num_heads": 4,
                "head_dim": 8,
                "short_conv_kernel_size": 4,
            },
        },
    ),
    "jamba": (
        "jamba",
        {
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 4,
            "mamba_d_state": 4,
            "mamba_dt_rank": 6,
            "use_mamba_kernels": False,
        },
    ),
    "granite-hybrid": (
        "granitemoehybrid",
        {
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "mamba_n_heads": 8,
            "mamba_d_head": 16,
            "mamba_d_state": 4,
            "mamba_chunk_size": 16,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 32,
            "attention_multiplier": 0.25,
            "position_embedding_type": "nope",
        },
    ),
    "nemotron-h": (
        "nemotron_h",
        {
            **_DEEPSEEK_EXPERTS,
            "layers_block_type": ["mamba", "attention", "moe", "mamba"],
            "num_hidden_layers": 4,
            "head_dim": 16,
            "mamba_num_heads": 8,
            "mamba_head_dim": 8,
            "ssm_state_size": 4,
            "n_groups": 2,
            "time_step_min": 1e-7,  # some transformers releases clamp each step to it
            "chunk_size": 16,
            "moe_shared_expert_intermediate_size": 32,
        },
    ),
    "falcon-h1": (
        "falcon_h1",
        {
            "head_dim": 16,
            "mamba_d_ssm": 64,
            "mamba_n_heads": 8,
            "mamba_d_head": 8,
            "mamba_d_state": 4,
            "mamba_n_groups": 2,
            "mamba_chunk_size": 16,
        },
    ),
    "lfm2-moe": (
        "lfm2_moe",
        {
            **_QWEN_EXPERTS,
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "num_dense_layers": 1,
            "conv_bias": True,
            "tie_word_embeddings": True,
        },
    ),
}

FAMILIES = {
    **HYBRID,
    "gemma3": (
        "gemma3_text",
        {
            **_SLIDING,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "query_pre_attn_scalar": 16,
            "tie_word_embeddings": True,
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_SLIDING,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 512,
            "final_logit_softcapping": 30.0,
            "initializer_range": 0.05,
            "tie_word_embeddings": True,
        },
    ),
    "gpt-oss": ("gpt_oss", {**_SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "mimo-v2": (
        "mimo_v2_flash",
        {
            **_DEEPSEEK_EXPERTS,
            "routed_scaling_factor": 1.0,
            "head_dim": 48,
            "v_head_dim": 32,
            "sliding_window": 24,
            "layer_types": ["full_attention", "sliding_attention"],
            # vLLM reads the same facts from these fields, which the published config has.
            "hybrid_layer_pattern": [0, 1],
            "moe_layer_freq": [0, 1],
            "layernorm_epsilon": 1e-5,
            "partial_rotary_factor": 0.334,
            "swa_head_dim": 48,
            "swa_v_head_dim": 32,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "rope_theta": 5e6,
            "swa_rope_theta": 1e4,
            "add_swa_attention_sink_bias": True,
        },
    ),
    "llama4": (
        "llama4_text",
        {
            "head_dim": 16,
            "attention_chunk_size": 32,
            "no_rope_layer_interval": 2,
            "num_local_experts": 4,
            "num_experts_per_tok": 1,
            "intermediate_size_mlp": 128,
        },
    ),
    "qwen3-moe": ("qwen3_moe", {**_QWEN_EXPERTS, "head_dim": 16, "norm_topk_prob": True}),
    "deepseek-v3": (
        "deepseek_v3",
        {
            **_DEEPSEEK_EXPERTS,
            **_LATENT,
            "first_k_dense_replace": 1,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
        },
    ),
    "glm-dsa": (
        "glm_moe_dsa",
        {
            **_SPARSE,
            "index_topk": 28,
            "num_hidden_layers": 3,
            "indexer_types": ["full", "shared", "full"],
        },
    ),
    "longcat": (
        "longcat_flash",
        {
            **_LATENT,
            "num_layers": 1,
            "head_dim": 8,
            "ffn_hidden_size": 128,
            "n_routed_experts": 6,
            "zero_expert_num": 4,
            "zero_expert_type": "identity",
            "moe_topk": 3,
            "expert_ffn_hidden_size": 48,
            "mla_scale_q_lora": True,
            "mla_scale_kv_lora": True,
        },
    ),
}

RECIPES = {
    **DENSE,
    **FAMILIES,
    "deep-llama": ("llama", {"num_hidden_layers": 4}),
    "deepseek-v32": ("deepseek_v32", _SPARSE),
}

# The first vLLM release on which a recipe runs, where that is not the oldest. The transformers that
# comes with the oldest cannot run LFM2-MoE, and saves weights for LongCat's zero experts.
FIRST_RELEASES = dict.fromkeys(("kimi-linear", "lfm2-moe", "longcat", "olmo-hybrid"), "0.35")
# The release from which vLLM no longer has the model.
REMOVED_IN = {"jamba": "0.35"}
# Once vLLM has read one of these configs, `AutoConfig` may give vLLM's class for it.
_SHADOWED_CONFIGS = {"deepseek-v32": "DeepseekV32Config", "kimi-linear": "KimiLinearConfig"}


@cache
def _directory():
    return tempfile.TemporaryDirectory(prefix="tiny-models-")


def model_folder(name):
    folder = Path(_directory().name, name)
    folder.mkdir(exist_ok=True)
    return folder


def tiny_config(name, **changes):
    from transformers import CONFIG_MAPPING, AutoConfig

    if name in FIRST_RELEASES and is_open(VLLM.before(FIRST_RELEASES[name])):
        pytest.skip(f"The recipe {name} runs from vLLM {FIRST_RELEASES[name]}.")
    if name in REMOVED_IN and is_open(VLLM.at_least(REMOVED_IN[name])):
        pytest.skip(f"vLLM {REMOVED_IN[name]} has dropped the model of the recipe {name}.")
    model_type, own = RECIPES[name]
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"This release of transformers has no {model_type}.")
    fields = {**COMMON, **copy.deepcopy(own), **changes}
    if name in _SHADOWED_CONFIGS:
        return getattr(import_module("transformers"), _SHADOWED_CONFIGS[name])(**fields)
    return AutoConfig.for_model(model_type, **fields)


@torch.no_grad()
def roughen(model):
    """Norms, biases and some routers start at constants that hide mistakes."""
    for key, weight in model.state_dict().items():
        if weight.is_floating_point() and (
            weight.dim() == 1 or key.endswith(("bias", "gate.weight"))
        ):
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


@cache
def tiny_model(name, seed=0, **changes):
    """The checkpoint's folder. It has no tokenizer: pass skip_tokenizer_init."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    config = tiny_config(name, **changes)
    model = roughen(AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    folder = model_folder("-".join(map(str, [name, seed, *changes, *changes.values()])))
    if name == "mimo-v2":
        # transformers would widen the window by one on reading this field, and vLLM does not.
        model.config.sliding_window_size = config.sliding_window
        ASSEMBLED[str(folder)] = model
    model.save_pretrained(folder)
    if name in _SHADOWED_CONFIGS:
        ASSEMBLED[str(folder)] = model
    if name == "kimi-linear":
        # transformers saves the dense layer's MLP under a name that neither Kimi nor vLLM uses.
        rename_weights(folder, r"layers\.0\.block_sparse_moe", "layers.0.mlp")
    return str(folder)


def rename_weights(folder, pattern, replacement):
    file = folder / "model.safetensors"
    weights = {re.sub(pattern, replacement, key): x.clone() for key, x in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})

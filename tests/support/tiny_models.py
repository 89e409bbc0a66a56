"""Small models with seeded random weights, for architectures that have no small checkpoint."""

import tempfile
from functools import cache
from pathlib import Path

import torch

_COMMON = {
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
    "bloom": ("bloom", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
}

RECIPES = {**DENSE}


@cache
def _directory():
    return tempfile.TemporaryDirectory(prefix="tiny-models-")


@cache
def tiny_model(name):
    """The checkpoint's folder. It has no tokenizer: pass skip_tokenizer_init."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, changes = RECIPES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **{**_COMMON, **changes}), dtype=torch.float32
    )
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:  # norms and biases start at constants that hide mistakes
                weight += 0.1 * torch.randn_like(weight)
    folder = Path(_directory().name, name)
    model.save_pretrained(folder)
    return str(folder)

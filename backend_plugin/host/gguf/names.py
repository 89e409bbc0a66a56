"""The names that transformers has for the tensors of a GGUF file."""

_OUTER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_PROJECTIONS = ("gate", "up", "down")
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in _PROJECTIONS},
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in _PROJECTIONS},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = _GEMMA_NORMS | {
    **{f"ffn_{x}_exps": f"experts.{x}_proj" for x in _PROJECTIONS},
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "inp_gate": "per_layer_input_gate",
    "layer_output_scale.weight": "layer_scalar",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "proj": "per_layer_projection",
}
_DELTA_NET = {
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "post_attention_norm": "post_attention_layernorm",
    "ssm_a": "linear_attn.A_log",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_NAMES_BY_MODEL_TYPE = {
    "gemma2": _GEMMA_NORMS,
    "gemma3_text": _GEMMA_NORMS,
    "gemma4_text": _GEMMA4,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.w1",
        "ffn_down_exps": "block_sparse_moe.experts.w2",
        "ffn_up_exps": "block_sparse_moe.experts.w3",
    },
}


def original_name(model_type: str, layer: int | None, name: str) -> str | None:
    """`name` is what follows `blk.N.`, if the tensor belongs to a layer."""
    names, prefix = _OUTER_NAMES, ""
    if layer is not None:
        names = _LAYER_NAMES | _NAMES_BY_MODEL_TYPE.get(model_type, {})
        prefix = f"model.layers.{layer}."
    if name in names:
        return prefix + names[name]
    stem, _, kind = name.partition(".")
    return f"{prefix}{names[stem]}.{kind}" if stem in names and kind in ("weight", "bias") else None

"""MiMo-V2's FP8 checkpoints, whose Q, K and V were rounded one tensor-parallel rank at a time.

There was a rank for each KV head of a layer without a window. So the blocks begin anew at each such
head, and one block holds both the end of its key and the start of its value.
"""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig

_MODEL_TYPES = ("mimo_v2", "mimo_v2_flash")


def is_own_share(model: ModelConfig, layer_name: str, ranks: int) -> bool:
    """Whether each rank gets the rows of the layer that were rounded together."""
    return layer_name.endswith("qkv_proj") and ranks > 1 and ranks == _rounding_ranks(model)


def mimo_split_problems(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """vLLM regroups the scales of a fused projection, but takes separate ones as they come."""
    model = config.model_config
    is_fused = getattr(model.hf_text_config, "attention_projection_layout", None) == "fused_qkv"
    ranks = _rounding_ranks(model)
    if ranks and not is_fused and config.parallel_config.tensor_parallel_size != ranks:
        yield (
            f"MiMo-V2 in FP8 with separate Q, K and V projections, except on {ranks} ranks",
            "Its blocks begin anew at each KV head, and vLLM then gives some weights the wrong "
            f"scales. Use --tensor-parallel-size {ranks}, or a checkpoint in another format.",
        )


def _rounding_ranks(model: ModelConfig) -> int:
    """0 for any other checkpoint, and where the heads are whole blocks."""
    text = model.hf_text_config
    if text.model_type not in _MODEL_TYPES or model.quantization != "fp8":
        return 0
    match (model.model_arch_config.quantization_config or {}).get("weight_block_size"):
        case [int(outputs), _] if outputs > 0 and text.head_dim % outputs:
            return int(text.num_key_value_heads)
    return 0

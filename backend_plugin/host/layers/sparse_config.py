"""Reads the config of a model with sparse attention as transformers does, and says what is refused.

In GLM-5.2 only some layers have an indexer. Each of the others reuses the latest choice of keys.
"""

from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.utils import get_pp_indices

from backend_plugin.core.device import Device

# vLLM builds these from its ordinary layers. Its other sparse models call GPU kernels.
_PORTABLE_ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
_OTHER_MODEL = "`backend-plugin docs models` lists the models that run."


def is_sparse(model: ModelConfig) -> bool:
    return bool(getattr(model.hf_text_config, "index_topk", None))


def sparse_model_problems(model: ModelConfig, device: Device) -> Iterator[tuple[str, str]]:
    if model.architecture not in _PORTABLE_ARCHITECTURES:
        yield f"the sparse attention of {model.architecture}", _OTHER_MODEL
    elif not device.capabilities.sparse_attention:
        yield f"sparse attention on the {device.name} device", _OTHER_MODEL


def sparse_pipeline_problems(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """A choice of keys does not travel from one pipeline stage to the next."""
    if config.model_config.architecture not in _PORTABLE_ARCHITECTURES:
        return
    reuses = _reusing_layers(config.model_config.hf_text_config)
    stages = config.parallel_config.pipeline_parallel_size
    for stage in range(stages):
        first, end = get_pp_indices(len(reuses), stage, stages)
        if first < end and reuses[first]:
            owners = ", ".join(str(layer) for layer, reused in enumerate(reuses) if not reused)
            yield (
                f"a pipeline stage that begins at layer {first}, which has no indexer of its own",
                f"Set VLLM_PP_LAYER_PARTITION so that each stage begins at one of: {owners}.",
            )


def complete_sparse_config(config: Any) -> None:
    """Add the fields that vLLM reads, where the config has only those that transformers does."""
    if getattr(config, "indexer_types", None):
        config.index_topk_pattern = "".join("S" if x else "F" for x in _reusing_layers(config))
    # For a drafter, vLLM changes the model type. Only GLM's config class has `indexer_types`.
    is_glm = hasattr(config, "indexer_types")
    # transformers has no choice in these, and so does not save them.
    implied = {
        "indexer_rope_interleave": is_glm,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    for name, value in implied.items():
        if not hasattr(config, name):
            setattr(config, name, value)


def _reusing_layers(config: Any) -> list[bool]:
    """For each layer, whether it reuses an earlier layer's choice."""
    layers = range(config.num_hidden_layers)
    if pattern := getattr(config, "index_topk_pattern", None):
        return [layer < len(pattern) and pattern[layer] in ("S", "shared") for layer in layers]
    if (period := getattr(config, "index_topk_freq", 1)) > 1:
        offset = getattr(config, "index_skip_topk_offset", 2)
        return [layer >= offset and (layer - offset + 1) % period > 0 for layer in layers]
    kinds = getattr(config, "indexer_types", None) or ["full" for _ in layers]
    return [kind == "shared" for kind in kinds]

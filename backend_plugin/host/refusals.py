"""The models and settings that are refused at start-up, each with its way out."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.v1.attention.selector import AttentionSelectorConfig

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError

INTEGER_CACHE = "int8_per_token_head"

_LEAVE_OUT = "Leave it out."
_OTHER_MODEL = "docs/models.md lists the models that run."

# Settings that must stay off, by their path in VllmConfig. Not every release has each of them.
_UNSUPPORTED_SETTINGS = {
    "lora_config": "LoRA (--enable-lora)",
    "ec_transfer_config": "--ec-transfer-config",
    "watermark_config": "--watermark-config",
    "weight_transfer_config": "--weight-transfer-config",
    "profiler_config.profiler": "--profiler-config",
    "model_config.logits_processors": "--logits-processors",
    "model_config.enable_prompt_embeds": "--enable-prompt-embeds",
    "model_config.enable_sleep_mode": "--enable-sleep-mode",
    "model_config.enable_cumem_allocator": "--enable-cumem-allocator",
    "model_config.enable_trace_replay": "--enable-trace-replay",
    "model_config.return_sampling_mask": "--return-sampling-mask",
    "model_config.use_fp64_gumbel": "--use-fp64-gumbel",
    "model_config.checkpoint_prepare_on_startup": "--checkpoint-prepare-on-startup",
    "model_config.multimodal_config.enable_mm_embeds": "--enable-mm-embeds",
    "model_config.multimodal_config.mm_encoder_only": "--mm-encoder-only",
    "model_config.multimodal_config.video_pruning_rate": "--video-pruning-rate",
    "cache_config.kv_offloading_size": "--kv-offloading-size",
    "cache_config.kv_sharing_fast_prefill": "--kv-sharing-fast-prefill",
    "cache_config.kv_cache_dtype_skip_layers": "--kv-cache-dtype-skip-layers",
    "cache_config.use_replayssm": "--use-replayssm",
    "offload_config.uva.cpu_offload_gb": "--cpu-offload-gb",
    "offload_config.prefetch.offload_group_size": "--offload-group-size",
    "parallel_config.enable_batch_sharded_sampling": "--enable-batch-sharded-sampling",
    "parallel_config.enable_fault_tolerance": "--enable-fault-tolerance",
    "parallel_config.ray_workers_use_nsight": "--ray-workers-use-nsight",
    "parallel_config.enable_dbo": "--enable-dbo",
    "parallel_config.ubatch_size": "--ubatch-size",
    "parallel_config.enable_eplb": "--enable-eplb",
    "parallel_config.enable_expert_parallel": "--enable-expert-parallel",
    "parallel_config.numa_bind": "--numa-bind",
    "observability_config.cudagraph_metrics": "--cudagraph-metrics",
    "observability_config.enable_layerwise_nvtx_tracing": "--enable-layerwise-nvtx-tracing",
}

# Sections that only steer vLLM's own kernels, with the fields that vLLM fills in by itself.
_SECTIONS_KEPT_AT_DEFAULTS = {
    "attention_config": ("sparse_mla_prefill_workspace_factor",),
    "aux_output_config": (),
    "mamba_config": (),
    "kernel_config": ("ir_op_priority", "enable_flashinfer_autotune", "enable_jit_warmup"),
}

SPECULATION_METHODS = ("eagle3", "eagle", "mtp", "draft_model", "ngram")

# The fields of --speculative-config that take effect, or that vLLM fills in.
_SPECULATION_FIELDS = frozenset({
    "code_revision", "disable_eagle_block_drop", "disable_padded_drafter_batch",
    "draft_model_config", "draft_parallel_config", "draft_tensor_parallel_size",
    "draft_decode_context_parallel_size", "enforce_eager", "max_model_len", "method", "model",
    "num_speculative_tokens", "num_speculative_tokens_per_batch_size", "prompt_lookup_max",
    "prompt_lookup_min", "quantization", "revision", "subfolder", "target_model_config",
    "target_parallel_config",
})  # fmt: skip

_SIZES_KEPT_AT_ONE = (
    "data_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
)

_UNSUPPORTED_ATTENTION = {
    "use_mla": "this model's form of latent attention",
    "use_sparse": "sparse attention",
    "use_mm_prefix": "bidirectional attention over images (try --language-model-only)",
    "use_non_causal": "non-causal attention",
    "use_rswa": "reference sliding-window attention",
}


def refuse_unsupported_config(config: VllmConfig, device: Device) -> None:
    for subject, way_out in _problems(config, device):
        raise UnsupportedError(subject, way_out)


def refuse_unsupported_attention(layer: AttentionSelectorConfig, device: Device) -> None:
    for field, subject in _UNSUPPORTED_ATTENTION.items():
        if getattr(layer, field):
            raise UnsupportedError(subject, _OTHER_MODEL)
    if layer.attn_type != "decoder":
        raise UnsupportedError(f"{layer.attn_type} attention layers", _OTHER_MODEL)
    if layer.head_size % (multiple := device.capabilities.head_size_multiple):
        raise UnsupportedError(
            f"a head size of {layer.head_size} on the {device.name} device",
            f"It needs a multiple of {multiple}; BACKEND_PLUGIN_DEVICE=reference takes any.",
        )


def _problems(config: VllmConfig, device: Device) -> Iterator[tuple[str, str]]:
    if config.model_config is not None:
        yield from _model_problems(config.model_config, device)
    if config.speculative_config is not None:
        yield from _speculation_problems(config.speculative_config, device)
    for path, subject in _UNSUPPORTED_SETTINGS.items():
        if _setting(config, path):
            yield subject, _LEAVE_OUT
    for section, filled_in in _SECTIONS_KEPT_AT_DEFAULTS.items():
        for name in _changed_fields(getattr(config, section)):
            if name not in filled_in:
                yield f"the setting {section}.{name}", _LEAVE_OUT
    yield from _parallel_problems(config.parallel_config)

    cache = config.cache_config
    if config.model_config is not None:
        dtype = str(config.model_config.dtype).removeprefix("torch.")
        rounded = [INTEGER_CACHE] if device.capabilities.integer_cache else []
        if cache.cache_dtype not in ("auto", dtype, *rounded):
            yield (
                f"--kv-cache-dtype {cache.cache_dtype} with a {dtype} model",
                "Leave it out: the cache takes the model's dtype."
                + "".join(f" For a smaller one, use {name}." for name in rounded),
            )
        if cache.mamba_cache_dtype not in ("auto", dtype):
            yield f"--mamba-cache-dtype {cache.mamba_cache_dtype} with a {dtype} model", _LEAVE_OUT
    if getattr(cache, "mamba_cache_mode", None) == "all":
        yield "--mamba-cache-mode all", "Use align, which is the default."
    if cache.block_size % (multiple := device.capabilities.block_size_multiple):
        yield f"--block-size {cache.block_size}", f"Use a multiple of {multiple}."


def _model_problems(model: ModelConfig, device: Device) -> Iterator[tuple[str, str]]:
    kinds = {
        f"{model.runner_type} models": model.runner_type not in ("generate", "draft"),
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": model.is_diffusion,
        "chunked local attention": model.attention_chunk_size is not None,
    }
    for kind, applies in kinds.items():
        if applies:
            yield f"{kind}, such as {model.architecture}", _OTHER_MODEL
    if model.dtype not in device.capabilities.dtypes:
        names = (str(dtype).removeprefix("torch.") for dtype in device.capabilities.dtypes)
        yield f"--dtype {model.dtype}", f"Use one of: {', '.join(names)}."


def _parallel_problems(parallel: ParallelConfig) -> Iterator[tuple[str, str]]:
    for name in _SIZES_KEPT_AT_ONE:
        if getattr(parallel, name) > 1:
            yield (
                f"--{name.replace('_', '-')} above 1",
                "Use --tensor-parallel-size or --pipeline-parallel-size, or run several servers.",
            )
    executor = parallel.distributed_executor_backend
    if parallel.world_size > 1 and executor in ("uni", "external_launcher"):
        yield f"several ranks under --distributed-executor-backend {executor}", "Use mp or ray."
    if executor == "ray" and not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True):
        yield "Ray's compiled graphs", "Unset VLLM_USE_RAY_V2_EXECUTOR_BACKEND."


def _speculation_problems(
    speculation: SpeculativeConfig, device: Device
) -> Iterator[tuple[str, str]]:
    if speculation.method not in SPECULATION_METHODS:
        yield (
            f"the speculation method {speculation.method}",
            f"The methods that work are: {', '.join(SPECULATION_METHODS)}.",
        )
    for field in dataclasses.fields(speculation):
        default = getattr(field.default, "default", field.default)  # inside a pydantic Field
        value = getattr(speculation, field.name)
        if field.init and field.name not in _SPECULATION_FIELDS and value and value != default:
            yield f"{field.name} in --speculative-config", _LEAVE_OUT
    inherited = (None, speculation.target_model_config.quantization)
    if speculation.method in ("mtp", "ngram") and speculation.quantization not in inherited:
        yield (
            f"quantization in --speculative-config with {speculation.method}",
            "Use --quantization.",
        )
    if speculation.method == "draft_model":
        yield from _model_problems(speculation.draft_model_config, device)


def _setting(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = getattr(config, name, None)
    return config


def _changed_fields(section: Any) -> list[str]:
    default = type(section)()
    names = (field.name for field in dataclasses.fields(section) if field.init)
    return [name for name in names if getattr(section, name) != getattr(default, name)]

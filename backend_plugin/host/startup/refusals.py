"""The models and combinations of settings that are refused at start-up, each with its way out."""

import dataclasses
from collections.abc import Iterator

from vllm import envs
from vllm.config import ModelConfig, ParallelConfig, ProfilerConfig, SpeculativeConfig, VllmConfig
from vllm.model_executor.models.registry import _LazyRegisteredModel
from vllm.v1.attention.selector import AttentionSelectorConfig

from backend_plugin.compat.probes import has_symbol
from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.attention import (
    CROSS,
    DECODER,
    ENCODER_ONLY,
    INTEGER_CACHE,
    refuse_head_size,
)
from backend_plugin.host.layers.sparse_config import (
    is_sparse,
    sparse_model_problems,
    sparse_pipeline_problems,
)
from backend_plugin.host.lora.refusals import lora_problems
from backend_plugin.host.media.whole_images import sees_whole_images, whole_image_problems
from backend_plugin.host.parallel.placement import placement_problems
from backend_plugin.host.quantization.mimo import mimo_split_problems
from backend_plugin.host.quantization.registry import FLOAT_FORMATS, ROUND_OR_LEAVE_OUT
from backend_plugin.host.startup.load_formats import load_format_problems
from backend_plugin.host.startup.problems import report_unsupported

_LEAVE_OUT = "Leave it out."
_OTHER_MODEL = "`backend-plugin docs models` lists the models that run."
_USE_RANKS = "Use --tensor-parallel-size, --pipeline-parallel-size or --data-parallel-size."

# The refusals of flags whose names say too little, or that have better advice than the default.
_EXPLAINED_FLAGS = {
    "--quantization-config": (
        "--quantization-config",
        "Leave it out: --quantization int8 and int4 take no settings, and a quantized checkpoint "
        "carries its own.",
    ),
    "--compilation-config.mode": (
        "torch.compile (--compilation-config.mode)",
        "Its ops are already native code: leave the mode out.",
    ),
    "--compilation-config.cudagraph_mode": (
        "CUDA graphs (--compilation-config.cudagraph_mode)",
        _LEAVE_OUT,
    ),
    **{
        flag: (f"{flag} above 1", _USE_RANKS)
        for flag in (
            "--decode-context-parallel-size",
            "--prefill-context-parallel-size",
        )
    },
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

# vLLM keeps the models that are written for particular hardware in this package. They launch CUDA
# or Triton kernels directly, often only in the forward pass, where `doctor` would not see it.
_HARDWARE_SPECIFIC_MODELS = "vllm.models."
# These are in that package too, but fall back to vLLM's ordinary layers.
_PORTABLE_MODELS = frozenset({"kimi_k3.amd.linear", "minicpm5_moe", "qwen3_5"})

# Kimi K3 shares Kimi Linear's class, and turns on its additions with these fields of the config.
_KIMI_K3_FIELDS = (
    "attn_res_block_size",
    "gate_lower_bound",
    "mla_use_output_gate",
    "routed_expert_hidden_size",
    "use_full_rank_gate",
)

# vLLM sizes these models' blocks for a recurrent state in the dtype of --mamba-cache-dtype.
LIGHTNING_ARCHITECTURES = ("BailingMoeV2_5ForCausalLM",)

_UNSUPPORTED_ATTENTION = {
    "use_mla": "this model's form of latent attention",
    "use_sparse": "sparse attention",
    "use_non_causal": "non-causal attention",
    "use_rswa": "reference sliding-window attention",
}


def refuse_unsupported_config(config: VllmConfig, device: Device) -> None:
    report_unsupported(_problems(config, device))


def refusal_of(flag: str) -> tuple[str, str]:
    """What to call the flag in its refusal, and what the user can do instead."""
    return _EXPLAINED_FLAGS.get(flag, (flag, _LEAVE_OUT))


def cache_dtype_advice(device: Device) -> str:
    smaller = f" For a smaller one, use {INTEGER_CACHE}." * device.capabilities.integer_cache
    return f"Leave it out: the cache takes the model's dtype.{smaller}"


def refuse_unsupported_attention(layer: AttentionSelectorConfig, device: Device) -> None:
    for field, subject in _UNSUPPORTED_ATTENTION.items():
        if getattr(layer, field):
            raise UnsupportedError(subject, _OTHER_MODEL)
    if layer.attn_type not in (DECODER, ENCODER_ONLY, CROSS):
        raise UnsupportedError(f"{layer.attn_type} attention layers", _OTHER_MODEL)
    refuse_head_size(layer.head_size, device)


def _problems(config: VllmConfig, device: Device) -> Iterator[tuple[str, str]]:
    if config.model_config is not None:
        model_problems = list(_model_problems(config.model_config, device))
        yield from model_problems
        yield from rounding_problems(config.model_config)
        yield from _cache_dtype_problems(config, device, model_runs=not model_problems)
        yield from _chunked_attention_problems(config)
        yield from sparse_pipeline_problems(config)
        yield from mimo_split_problems(config)
        yield from _dory_problems(config)
        yield from _task_problems(config)
        yield from lora_problems(config, device)
    if config.speculative_config is not None:
        yield from _speculation_problems(config.speculative_config, device)
    yield from (refusal_of(flag) for flag, is_on in _features(config).items() if is_on)
    yield from _expert_parallel_problems(config, device)
    yield from _executor_problems(config.parallel_config)
    yield from placement_problems(config, device)
    yield from _profiler_problems(config.profiler_config)
    yield from load_format_problems(config)

    cache = config.cache_config
    if is_open(VLLM.before("0.35")) and cache.mamba_cache_mode == "all":
        yield "--mamba-cache-mode all", "Use align, which is the default."
    if cache.block_size % (multiple := device.capabilities.block_size_multiple):
        yield f"--block-size {cache.block_size}", f"Use a multiple of {multiple}."


def _features(config: VllmConfig) -> dict[str, object]:
    """Whether each feature that would give wrong answers is on, by the name of its flag.

    flags.py has already checked the flags. But a program may build its config directly.
    """
    parallel, model = config.parallel_config, config.model_config
    features = {
        "--ec-transfer-config": config.ec_transfer_config,
        "--watermark-config": config.watermark_config,
        "--weight-transfer-config": config.weight_transfer_config,
        "--enable-return-routed-experts": config.aux_output_config.enable_return_routed_experts,
        "--kv-offloading-size": config.cache_config.kv_offloading_size,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
    }
    if model is not None:
        features["--return-sampling-mask"] = model.return_sampling_mask
        if (media := model.multimodal_config) is not None:
            features["--enable-mm-embeds"] = media.enable_mm_embeds
            features["--mm-encoder-only"] = media.mm_encoder_only
            features["--video-pruning-rate"] = media.video_pruning_rate
    return features


def _cache_dtype_problems(
    config: VllmConfig, device: Device, model_runs: bool
) -> Iterator[tuple[str, str]]:
    cache, model = config.cache_config, config.model_config
    dtype = str(model.dtype).removeprefix("torch.")
    integers = [INTEGER_CACHE] if device.capabilities.integer_cache else []
    if cache.cache_dtype not in ("auto", dtype, *integers):
        if "float" in cache.cache_dtype:
            subject = f"--kv-cache-dtype {cache.cache_dtype} with a {dtype} model"
            yield subject, cache_dtype_advice(device)
        elif model_runs:  # flags.py refuses such a flag, so the checkpoint has set this
            subject = f"the {cache.cache_dtype} KV cache that this checkpoint asks for"
            yield subject, f"Try --kv-cache-dtype {dtype}."
    state_dtype = "float32" if model.architecture in LIGHTNING_ARCHITECTURES else dtype
    if cache.mamba_cache_dtype not in ("auto", state_dtype):
        yield f"--mamba-cache-dtype {cache.mamba_cache_dtype} with a {dtype} model", _LEAVE_OUT


def _chunked_attention_problems(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """KV transfer and drafters do not expect the blocks of earlier chunks to be freed."""
    keeps_blocks = config.scheduler_config.disable_hybrid_kv_cache_manager
    if not config.model_config.attention_chunk_size or keeps_blocks:
        return
    speculation, way_out = config.speculative_config, "Add --disable-hybrid-kv-cache-manager."
    if config.kv_transfer_config is not None:
        yield "KV transfer from a hybrid cache with chunked local attention", way_out
    if speculation is not None and speculation.method != "ngram":
        yield "a drafter on a hybrid cache with chunked local attention", way_out


def _task_problems(config: VllmConfig) -> Iterator[tuple[str, str]]:
    model, speculation = config.model_config, config.speculative_config
    if model.runner_type == "pooling":
        kind, speculates = "a pooling model", speculation is not None
    elif model.is_encoder_decoder:
        kind, speculates = "Whisper", speculation is not None and speculation.method != "ngram"
    else:
        return
    if speculates:
        yield f"this --speculative-config with {kind}", _LEAVE_OUT
    if config.kv_transfer_config is not None:
        yield f"KV transfer with {kind}", "Leave out --kv-transfer-config, and run several servers."
    if model.enable_prompt_embeds and model.is_encoder_decoder:
        yield f"--enable-prompt-embeds with {kind}", _LEAVE_OUT


def _model_problems(model: ModelConfig, device: Device) -> Iterator[tuple[str, str]]:
    kinds = {
        f"{model.runner_type} models": model.runner_type not in ("generate", "draft", "pooling"),
        "encoder-decoder models other than Whisper": (
            model.is_encoder_decoder and model.architecture != "WhisperForConditionalGeneration"
        ),
        "diffusion models": model.is_diffusion,
        # Where a sparse model does, `sparse_model_problems` gives the more exact reason.
        "models that call GPU kernels of their own": not is_sparse(model)
        and _calls_gpu_kernels(model),
        f"chunked local attention on the {device.name} device": (
            bool(model.attention_chunk_size) and device.capabilities.static_shapes
        ),
        # Their output leaves the experts' op as a side effect, which a compiled graph would miss.
        f"zero experts on the {device.name} device": (
            bool(getattr(model.hf_text_config, "zero_expert_num", 0))
            and device.capabilities.static_shapes
        ),
    }
    for kind, applies in kinds.items():
        if applies:
            yield f"{kind}, such as {model.architecture}", _OTHER_MODEL
    if sees_whole_images(model):
        yield from whole_image_problems(model, device)
    if is_sparse(model):
        yield from sparse_model_problems(model, device)
    if model.hf_text_config.model_type == "mimo_v2_flash":
        yield from _mimo_problems(model)
    if model.architecture == "KimiLinearForCausalLM" and not _calls_gpu_kernels(model):
        yield from _kimi_problems(model)
    if model.dtype not in device.capabilities.dtypes:
        names = (str(dtype).removeprefix("torch.") for dtype in device.capabilities.dtypes)
        yield (
            f"--dtype {str(model.dtype).removeprefix('torch.')}",
            f"Use one of: {', '.join(names)}.",
        )


def rounding_problems(model: ModelConfig) -> Iterator[tuple[str, str]]:
    """On a GPU, these flags also round an unquantized checkpoint."""
    if model.quantization in FLOAT_FORMATS and model.model_arch_config.quantization_config is None:
        yield f"{model.quantization} quantization of an unquantized checkpoint", ROUND_OR_LEAVE_OUT


def _mimo_problems(model: ModelConfig) -> Iterator[tuple[str, str]]:
    """vLLM ignores this model's `rope_parameters`, and would quietly use a base of its own."""
    if "rope_theta" not in model.hf_text_config.to_dict():
        yield (
            "a MiMo-V2 config without rope_theta",
            "Add rope_theta and swa_rope_theta to config.json, as the published config has them.",
        )


def _dory_problems(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if config.model_config.architecture != "DoryForCausalLM":
        return
    if config.parallel_config.world_size > 1:
        yield "Dory on several ranks", "vLLM's class runs on only one."
    if getattr(config.model_config.hf_text_config, "recurrent_kv_cache_mode", "") == "last_loop":
        yield (
            "Dory with recurrent_kv_cache_mode last_loop",
            "An answer would depend on how its prompt was chunked. Set it to per_loop.",
        )


def _kimi_problems(model: ModelConfig) -> Iterator[tuple[str, str]]:
    fields = model.hf_text_config.to_dict()
    if not (fields.get("linear_attn_config") and fields.get("mla_use_nope")):
        yield (
            "a Kimi Linear config without linear_attn_config and mla_use_nope",
            "vLLM reads them, so add them to config.json, as the published config has them.",
        )
        return
    for name in filter((fields | fields["linear_attn_config"]).get, _KIMI_K3_FIELDS):
        yield f"Kimi models with {name}", _OTHER_MODEL


def _calls_gpu_kernels(model: ModelConfig) -> bool:
    entry = model.registry.models.get(model.architecture)
    # Only the entries that vLLM imports on first use, as it does all its own, name a module.
    module = entry.module_name if isinstance(entry, _LazyRegisteredModel) else ""
    inner = module.removeprefix(_HARDWARE_SPECIFIC_MODELS)
    is_portable = not _PORTABLE_MODELS.isdisjoint((inner, inner.partition(".")[0]))
    return module.startswith(_HARDWARE_SPECIFIC_MODELS) and not is_portable


def _profiler_problems(profiler: ProfilerConfig) -> Iterator[tuple[str, str]]:
    if profiler.profiler not in (None, "torch"):
        yield f"the {profiler.profiler} profiler", "Use --profiler-config.profiler=torch."
    if activities := set(profiler.torch_profiler_activities or ()) - {"CPU"}:
        yield f"profiling the activity {min(activities)}", "Leave out torch_profiler_activities."


def _expert_parallel_problems(config: VllmConfig, device: Device) -> Iterator[tuple[str, str]]:
    parallel, model, flag = config.parallel_config, config.model_config, "--enable-expert-parallel"
    if not parallel.enable_expert_parallel:
        return
    if not device.capabilities.expert_parallel:
        yield refusal_of(flag)
    elif parallel.expert_placement_strategy != "linear":
        yield f"--expert-placement-strategy {parallel.expert_placement_strategy}", _LEAVE_OUT
    elif model is not None and model.model_weights:
        yield f"{flag} with a GGUF file", _LEAVE_OUT


def _executor_problems(parallel: ParallelConfig) -> Iterator[tuple[str, str]]:
    executor = parallel.distributed_executor_backend
    if parallel.world_size > 1 and executor in ("uni", "external_launcher"):
        yield f"several ranks under --distributed-executor-backend {executor}", "Use mp or ray."
    has_graphs = has_symbol("vllm.v1.executor.ray_executor")
    if has_graphs and executor == "ray" and not envs.VLLM_USE_RAY_V2_EXECUTOR_BACKEND:
        yield "Ray's compiled graphs", "Unset VLLM_USE_RAY_V2_EXECUTOR_BACKEND."


def _speculation_problems(
    speculation: SpeculativeConfig, device: Device
) -> Iterator[tuple[str, str]]:
    if speculation.method not in SPECULATION_METHODS:
        yield (
            f"the speculation method {speculation.method}",
            f"The methods that work are: {', '.join(SPECULATION_METHODS)}.",
        )
        return  # vLLM has filled in that method's own fields
    drafter = speculation.draft_model_config
    if speculation.method == "mtp" and drafter.hf_config.model_type == "gemma4_mtp":
        yield (
            "Gemma 4's assistant, a drafter that reads its target's KV cache",
            "Use the method ngram, or leave --speculative-config out.",
        )
    for field in dataclasses.fields(speculation):
        default = getattr(field.default, "default", field.default)  # inside a pydantic Field
        value = getattr(speculation, field.name)
        if field.init and field.name not in _SPECULATION_FIELDS and value and value != default:
            yield (
                f"speculation with {field.name}",
                "Leave it out of --speculative-config or, if the drafter's checkpoint sets it, use "
                "another drafter.",
            )
    inherited = (None, speculation.target_model_config.quantization)
    if speculation.method in ("mtp", "ngram") and speculation.quantization not in inherited:
        yield (
            f"quantization in --speculative-config with {speculation.method}",
            "Use --quantization.",
        )
    if speculation.method not in ("mtp", "ngram"):
        yield from rounding_problems(speculation.draft_model_config)
    if speculation.method == "draft_model":
        yield from _model_problems(speculation.draft_model_config, device)

"""Checks what reaches vLLM from outside its flags: environment variables and entry points."""

import os
from collections.abc import Iterator
from importlib import metadata

from vllm import envs

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import warn_once
from backend_plugin.host.step.processor_classes import ENTRY_POINT_GROUP, is_enabled, load_processor

# vLLM's variables that work here or only describe the build, without the prefix VLLM_. Setting any
# other draws a warning. A test fails when vLLM adds a variable, so that someone classifies it.
WORKING_VARIABLES = frozenset({
    "ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE",
    "ALLOW_INSECURE_SERIALIZATION", "ALLOW_LONG_MAX_MODEL_LEN", "API_KEY", "ASSETS_CACHE",
    "ASSETS_CACHE_MODEL_CLEAN", "AUDIO_FETCH_TIMEOUT", "BATCH_INVARIANT",
    "BEAM_ALWAYS_CONSTRAIN_OUTPUT", "BUILD_COMMIT", "BUILD_PIPELINE", "BUILD_URL", "CACHE_ROOT",
    "CHAT_TEMPLATE_FUEL", "CHAT_TEMPLATE_RENDER_TIMEOUT", "COMPUTE_NANS_IN_LOGITS",
    "CONFIGURE_LOGGING", "CONFIG_ROOT", "CUSTOM_SCOPES_FOR_PROFILING",
    "DEBUG_LOG_API_SERVER_RESPONSE", "DEBUG_MFU_METRICS", "DISABLE_LOG_LOGO",
    "DISABLE_REQUEST_ID_RANDOMIZATION", "DISTRIBUTED_USE_SPLIT_GROUP", "DOCKER_BUILD_CONTEXT",
    "DO_NOT_TRACK", "DP_SIZE", "ENABLE_COHERE_API", "ENABLE_RESPONSES_API_STORE",
    "ENABLE_V1_MULTIPROCESSING", "ENFORCE_STRICT_TOOL_CALLING", "ENGINE_READY_TIMEOUT_S",
    "EXECUTE_MODEL_TIMEOUT_SECONDS", "GC_DEBUG", "GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS",
    "GPT_OSS_SYSTEM_TOOL_MCP_LABELS", "HOST_IP", "HTTP_MAX_REQUEST_BODY_SIZE",
    "HTTP_TIMEOUT_KEEP_ALIVE", "IMAGE_FETCH_TIMEOUT", "IMAGE_TAG", "KEEP_ALIVE_ON_ENGINE_DEATH",
    "KV_CACHE_LAYOUT", "KV_EVENTS_USE_INT_BLOCK_HASHES", "LOGGING_COLOR", "LOGGING_CONFIG_PATH",
    "LOGGING_LEVEL", "LOGGING_PREFIX", "LOGGING_STREAM", "LOG_BATCHSIZE_INTERVAL",
    "LOG_MODEL_INSPECTION", "LOG_STATS_INTERVAL", "LOOPBACK_IP", "MAIN_CUDA_VERSION",
    "MAX_AUDIO_CLIP_FILESIZE_MB", "MAX_AUDIO_DECODE_BYTES", "MAX_AUDIO_DECODE_DURATION_S",
    "MAX_AUDIO_PREPROCESS_WORKERS", "MAX_BAD_WORDS_TOTAL_TOKENS", "MAX_COMPLETION_PROMPTS",
    "MAX_EMBED_DECODE_BYTES", "MAX_IMAGE_PIXELS", "MAX_MEDIA_DOWNLOAD_SIZE_MB",
    "MAX_MEDIA_PREPROCESSING_BYTES", "MAX_MEDIA_REQUEST_DECODE_BYTES",
    "MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB", "MAX_NUM_BAD_WORDS", "MAX_N_SEQUENCES",
    "MAX_STOP_STRINGS", "MAX_STOP_TOKEN_IDS", "MAX_TOKENIZE_TOKENS", "MEDIA_CACHE",
    "MEDIA_CACHE_MAX_SIZE_MB", "MEDIA_CACHE_TTL_HOURS", "MEDIA_CONNECTOR",
    "MEDIA_FETCH_MAX_RETRIES", "MEDIA_LOADING_THREAD_COUNT", "MEDIA_URL_ALLOW_REDIRECTS",
    "MLA_DISABLE", "MODEL_REDIRECT_PATH", "MQ_MAX_CHUNK_BYTES_MB", "MSGPACK_ZERO_COPY_THRESHOLD",
    "NO_USAGE_STATS", "OBJECT_STORAGE_SHM_BUFFER_NAME", "PLUGINS", "PORT", "PP_LAYER_PARTITION",
    "PROCESS_NAME_PREFIX", "RAISE_ON_LOGIT_NANS", "RAY_BUNDLE_INDICES",
    "RAY_EXTRA_ENV_VARS_TO_COPY", "RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY", "RAY_PER_WORKER_GPUS",
    "REGEX_COMPILATION_TIMEOUT_S", "REPLICATE_EMBED", "REQUEST_BODY_LOG_LEVEL",
    "RINGBUFFER_WARNING_INTERVAL", "RPC_BASE_PATH", "RUST_FRONTEND_PATH", "SERVER_DEV_MODE",
    "SKIP_MODEL_NAME_VALIDATION", "SKIP_PRECOMPILED_VERSION_SUFFIX", "SKIP_VERSION_SUFFIX",
    "SYSTEM_START_DATE", "TARGET_DEVICE", "TOOL_JSON_ERROR_AUTOMATIC_RETRY",
    "TOOL_PARSE_REGEX_TIMEOUT_SECONDS", "TRACE_FUNCTION", "USAGE_SOURCE", "USAGE_STATS_SERVER",
    "USE_EXPERIMENTAL_PARSER_CONTEXT", "USE_FASTOKENS", "USE_HW_AGNOSTIC", "USE_MODELSCOPE",
    "USE_PRECOMPILED", "USE_PRECOMPILED_RUST", "USE_RAY_V2_EXECUTOR_BACKEND", "USE_RUST_BENCH",
    "USE_RUST_FRONTEND", "USE_SPINLOOP_EXT", "V1_OUTPUT_PROC_CHUNK_SIZE", "V1_USE_OUTLINES_CACHE",
    "VIDEO_FETCH_TIMEOUT", "VIDEO_LOADER_BACKEND", "WORKER_MULTIPROC_METHOD",
    "WORKER_SHUTDOWN_TIMEOUT_SECONDS", "XGRAMMAR_CACHE_MB",
})  # fmt: skip
# These work where the machine's CPUs run the model.
CPU_VARIABLES = frozenset({"CPU_KVCACHE_SPACE", "CPU_NUM_OF_RESERVED_CPU", "CPU_OMP_THREADS_BIND"})

# Variables that do change something here, but not what their names say.
MISLEADING_VARIABLES = {
    "USE_V2_MODEL_RUNNER": (
        "does not choose a model runner: vllm-backend-plugin always uses its own. It still changes "
        "the scheduler's messages and vLLM's checks of the config, so unset it."
    ),
}

# Our model runner loads this group. vLLM's front end loads all the others.
LOGITS_PROCESSORS = ENTRY_POINT_GROUP


def warn_of_idle_variables(device: Device) -> None:
    """Warn of vLLM's variables that do nothing here. vLLM itself warns of unknown ones."""
    working = WORKING_VARIABLES | (
        CPU_VARIABLES if device.capabilities.shares_host_memory else set()
    )
    for name in sorted(os.environ.keys() & envs.environment_variables.keys()):
        short_name = name.removeprefix("VLLM_")
        if short_name in MISLEADING_VARIABLES:
            warn_once(f"{name} {MISLEADING_VARIABLES[short_name]}")
        elif name.startswith("VLLM_") and short_name not in working:
            warn_once(f"{name} has no effect on vllm-backend-plugin's {device.name} device.")


def entry_point_problems() -> Iterator[tuple[str, str]]:
    """Each problem's subject and way out."""
    for point in metadata.entry_points(group=LOGITS_PROCESSORS):
        owner = point.dist.name if point.dist else point.value
        subject = f"the logits processor {point.name}, which {owner} installs"
        if not is_enabled(point):
            warn_once(f"VLLM_PLUGINS leaves out {subject}, so it is not applied.")
            continue
        try:
            load_processor(point)
        except PluginError as error:
            way_out = "Uninstall it or, to serve without it, set VLLM_PLUGINS=backend_plugin."
            yield subject, f"{error} {way_out}"

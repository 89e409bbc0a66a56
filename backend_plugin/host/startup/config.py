"""Settles vLLM's configuration for this backend."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.log import logger
from backend_plugin.host.media.whole_images import sees_whole_images
from backend_plugin.host.parallel.placement import settle_placement
from backend_plugin.host.startup.problems import gathering_problems, reporting
from backend_plugin.host.startup.refusals import LIGHTNING_ARCHITECTURES, refuse_unsupported_config
from backend_plugin.settings import Options

# vLLM keeps processed images in the engine's memory, by default 4 GiB of them on any machine.
_IMAGE_CACHE_SHARE_OF_MEMORY = 1 / 16


def choose_eager_execution(config: VllmConfig) -> None:
    """Turn off torch.compile and CUDA graphs.

    A user's flag for either has already been refused, but some models' config hooks turn them on.
    """
    compilation = config.compilation_config
    compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    compilation.mode = CompilationMode.NONE
    compilation.cudagraph_mode = CUDAGraphMode.NONE


def settle_config(config: VllmConfig, device: Device, worker_class: str) -> None:
    _keep_cache_exact(config)
    with gathering_problems():
        with reporting():
            _check_options(config, device)
        refuse_unsupported_config(config, device)
    settle_placement(config, device)
    _fit_image_cache(config, device)
    if config.model_config is not None and sees_whole_images(config.model_config):
        config.scheduler_config.disable_chunked_mm_input = True
    if not config.scheduler_config.enable_chunked_prefill:
        # Older schedulers would cut prompts at it even so, and an encoder needs its text whole.
        config.scheduler_config.long_prefill_token_threshold = 0
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = worker_class
    config.parallel_config.disable_custom_all_reduce = True
    if config.parallel_config.distributed_executor_backend == "ray":
        from backend_plugin.host.parallel.ray_executor import PluginRayExecutor

        config.parallel_config.distributed_executor_backend = PluginRayExecutor
    _settle_async_scheduling(config, device)
    cache = config.cache_config
    if cache.mamba_ssm_cache_dtype not in ("auto", "float32"):
        # It may come from the checkpoint and not from the user, so it cannot be refused.
        logger.warning(
            "Recurrent states are float32, not %s: rounding them between steps would make an "
            "answer depend on how its prompt was chunked.",
            cache.mamba_ssm_cache_dtype,
        )
    cache.mamba_ssm_cache_dtype = "float32"
    if config.model_config and config.model_config.architecture in LIGHTNING_ARCHITECTURES:
        cache.mamba_cache_dtype = "float32"


def _settle_async_scheduling(config: VllmConfig, device: Device) -> None:
    """vLLM turns it on by default. Where the host itself computes, it has nothing to overlap."""
    scheduler = config.scheduler_config
    needs_tokens_at_once = {
        "speculative decoding": config.speculative_config is not None,
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "KV transfer": config.kv_transfer_config is not None,
    }
    if not device.capabilities.asynchronous:
        scheduler.async_scheduling = False
    for feature, is_on in needs_tokens_at_once.items():
        if is_on and scheduler.async_scheduling:
            logger.info("Async scheduling is off, because this backend has none with %s.", feature)
            scheduler.async_scheduling = False


def _keep_cache_exact(config: VllmConfig) -> None:
    """vLLM takes the cache's type from a ModelOpt checkpoint, whose weights do not depend on it."""
    model, cache = config.model_config, config.cache_config
    is_modelopt = model is not None and (model.quantization or "").startswith("modelopt")
    if is_modelopt and cache.cache_dtype.startswith(("fp8", "nvfp4")):
        logger.info(
            "The checkpoint suggests a KV cache in %s, but the cache keeps the model's dtype. "
            "Pass --kv-cache-dtype fp8 to halve its size.",
            cache.cache_dtype,
        )
        cache.cache_dtype = "auto"


def _check_options(config: VllmConfig, device: Device) -> None:
    if (
        Options.parse(config.additional_config).bucket_growth
        and not device.capabilities.static_shapes
    ):
        raise UnsupportedError(
            f"bucket_growth on the {device.name} device", "It pads nothing: leave the option out."
        )


def _fit_image_cache(config: VllmConfig, device: Device) -> None:
    media = config.model_config.multimodal_config if config.model_config else None
    if media is None or not device.capabilities.shares_host_memory:
        return
    fitting = device.memory().total * _IMAGE_CACHE_SHARE_OF_MEMORY / 2**30
    if fitting < media.mm_processor_cache_gb == type(media)().mm_processor_cache_gb:
        logger.info("--mm-processor-cache-gb defaults to %.2f on this machine.", fitting)
        media.mm_processor_cache_gb = fitting

"""Settles vLLM's configuration for this backend."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.log import logger
from backend_plugin.host.refusals import refuse_unsupported_config
from backend_plugin.settings import Options


def choose_eager_execution(config: VllmConfig) -> None:
    """Runs before vLLM fills in its defaults, while a choice of the user's can still be told."""
    compilation = config.compilation_config
    if compilation.mode not in (None, CompilationMode.NONE):
        raise UnsupportedError(
            f"torch.compile (--compilation-config mode {compilation.mode.name})",
            "Its ops are already native code: leave the mode out.",
        )
    if compilation.cudagraph_mode not in (None, CUDAGraphMode.NONE):
        raise UnsupportedError("CUDA graphs", "Leave out cudagraph_mode.")
    if compilation.cudagraph_capture_sizes or compilation.max_cudagraph_capture_size:
        # vLLM sets these itself for some models, so they cannot be refused.
        logger.warning("CUDA graph capture sizes have no effect: this backend captures none.")
        compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    compilation.mode = CompilationMode.NONE
    compilation.cudagraph_mode = CUDAGraphMode.NONE


def settle_config(config: VllmConfig, device: Device, worker_class: str) -> None:
    options = Options.parse(config.additional_config)
    if options.bucket_growth is not None and not device.capabilities.static_shapes:
        raise UnsupportedError(
            f"bucket_growth on the {device.name} device", "It pads nothing: leave the option out."
        )
    refuse_unsupported_config(config, device)
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = worker_class
    config.parallel_config.disable_custom_all_reduce = True
    if config.parallel_config.distributed_executor_backend == "ray":
        from backend_plugin.host.ray_executor import PluginRayExecutor

        config.parallel_config.distributed_executor_backend = PluginRayExecutor
    if config.scheduler_config.async_scheduling:
        # vLLM has by now turned it on by default, so the user's choice cannot be told.
        logger.info(
            "Async scheduling is off, whatever --async-scheduling says: the model runner "
            "returns each step's tokens before the next step is scheduled."
        )
        config.scheduler_config.async_scheduling = False
    cache = config.cache_config
    if cache.mamba_ssm_cache_dtype not in ("auto", "float32"):
        # It may come from the checkpoint and not from the user, so it cannot be refused.
        logger.warning(
            "Recurrent states are float32, not %s: rounding them between steps would make an "
            "answer depend on how its prompt was chunked.",
            cache.mamba_ssm_cache_dtype,
        )
    cache.mamba_ssm_cache_dtype = "float32"

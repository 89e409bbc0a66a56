"""vLLM's process groups, which its layers need even in a single process."""

from vllm import platforms
from vllm.config import VllmConfig
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)


def start_process_groups(config: VllmConfig, rank: int, local_rank: int, rendezvous: str) -> None:
    parallel, backend = config.parallel_config, platforms.current_platform.dist_backend
    init_distributed_environment(parallel.world_size, rank, rendezvous, local_rank, backend)
    ensure_model_parallel_initialized(
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    )


def stop_process_groups() -> None:
    destroy_model_parallel()
    destroy_distributed_environment()

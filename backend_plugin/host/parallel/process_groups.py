"""vLLM's process groups, which its layers need even in a single process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from vllm import platforms
from vllm.config import VllmConfig
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
    parallel_state,
)


def start_process_groups(config: VllmConfig, rank: int, local_rank: int, rendezvous: str) -> None:
    parallel, backend = config.parallel_config, platforms.current_platform.dist_backend
    if parallel.nnodes == 1 and not parallel.use_ray:
        # gloo has no authentication, and would listen on the host's public address.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    seconds = parallel.distributed_timeout_seconds
    timeout = None if seconds is None else timedelta(seconds=seconds)
    init_distributed_environment(
        parallel.world_size, rank, rendezvous, local_rank, backend, timeout
    )
    ensure_model_parallel_initialized(
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    )


def stop_process_groups() -> None:
    destroy_model_parallel()
    destroy_distributed_environment()


def gather(value: Any, group: Any) -> list[Any]:
    """Each rank's `value`, in the group's order. All of them must call this."""
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group.cpu_group)
    return values


@contextmanager
def as_whole_model(tensor_group: Any) -> Iterator[None]:
    """Within it, vLLM's layers see one pipeline stage that is sharded over `tensor_group`."""
    outer = parallel_state._TP, parallel_state._PP
    parallel_state._TP, parallel_state._PP = tensor_group, lone_group()
    try:
        yield
    finally:
        parallel_state._TP, parallel_state._PP = outer


def lone_group() -> Any:
    """A group of just this rank. Data parallelism is refused, so its group is one."""
    return parallel_state.get_dp_group()

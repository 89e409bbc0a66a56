"""vLLM's process groups, which its layers need even in a single process."""

import os
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TypeVar

import torch
from vllm import platforms
from vllm.config import VllmConfig
from vllm.distributed import (
    GroupCoordinator,
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    get_world_group,
    init_distributed_environment,
    init_model_parallel_group,
    parallel_state,
)

from backend_plugin.compat.patching import rebound

Value = TypeVar("Value")

_lone_group: GroupCoordinator | None = None


def start_process_groups(config: VllmConfig, rank: int, local_rank: int, rendezvous: str) -> None:
    parallel, backend = config.parallel_config, platforms.current_platform.dist_backend
    if parallel.nnodes == 1 and not parallel.use_ray:
        # gloo has no authentication, and would listen on the machine's public address.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    seconds = parallel.distributed_timeout_seconds
    timeout = None if seconds is None else timedelta(seconds=seconds)
    init_distributed_environment(
        parallel.world_size, rank, rendezvous, local_rank, backend, timeout
    )
    ensure_model_parallel_initialized(
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    )


def start_lone_groups() -> None:
    """Gives each rank a group of its own, as none of vLLM's groups is sure to have one rank.

    Every rank must call this, because all ranks take part in creating any process group.
    """
    global _lone_group
    world = get_world_group()
    _lone_group = init_model_parallel_group(
        [[one] for one in world.ranks],
        world.local_rank,
        platforms.current_platform.dist_backend,
        group_name="lone",
        use_device_communicator=False,
    )


def stop_process_groups() -> None:
    global _lone_group
    # If vLLM has already shut torch.distributed down, the group has gone with it.
    if _lone_group is not None and torch.distributed.is_initialized():
        _lone_group.destroy()
    _lone_group = None
    destroy_model_parallel()
    destroy_distributed_environment()


def lone_group() -> GroupCoordinator:
    """A process group that holds only this rank."""
    if _lone_group is None:
        raise RuntimeError("lone_group() needs start_lone_groups() before it")
    return _lone_group


def gather(value: Value, group: GroupCoordinator) -> list[Value]:
    """Each rank's `value`, in the group's order. Every rank of the group must call this."""
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group.cpu_group)
    return values


def as_whole_model(tensor_group: GroupCoordinator) -> AbstractContextManager[None]:
    """Within it, vLLM's layers see a single pipeline stage that is sharded over `tensor_group`."""
    return rebound("drafter_process_groups", parallel_state, _TP=tensor_group, _PP=lone_group())

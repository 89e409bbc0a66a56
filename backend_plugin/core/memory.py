"""How much memory the weights and the KV cache may take."""

from collections.abc import Sequence
from dataclasses import dataclass

from backend_plugin.core.errors import PluginError

# By default the cache leaves the rest of a shared memory to other programs.
_SHARE_OF_HOST_MEMORY = 0.5
_SHARE_OF_DEVICE_MEMORY = 0.9


@dataclass(frozen=True)
class Memory:
    """A device's memory in bytes, within any container limit."""

    total: int
    free: int
    own: int  # held by this process


@dataclass(frozen=True)
class Allowance:
    """One rank's share of a machine's memory, or of its NUMA node's."""

    total: int
    usable: int  # the most that its process may come to hold


@dataclass(frozen=True)
class CacheDemand:
    """Bytes that the configuration calls for."""

    one_request: int  # a cache that holds one request of the greatest length
    all_requests: int  # one that holds as many of those as may run at once
    activations: int  # the largest step's temporaries
    images: int = 0  # the part of `activations` that is set aside for images and videos


def pool_memory(views: Sequence[Memory]) -> Memory:
    """Combines the readings of several processes that share one memory."""
    return Memory(
        total=min(view.total for view in views),
        free=min(view.free for view in views),
        own=sum(view.own for view in views),
    )


def within_allowances(memory: Memory, allowances: Sequence[Allowance]) -> Memory:
    """`memory` as some ranks may use it. They need about the same, so the least share counts."""
    total = len(allowances) * min(one.total for one in allowances)
    unused = len(allowances) * min(one.usable for one in allowances) - memory.own
    return Memory(min(memory.total, total), max(0, min(memory.free, unused)), memory.own)


def pool_demands(demands: Sequence[CacheDemand]) -> CacheDemand:
    return CacheDemand(
        one_request=sum(demand.one_request for demand in demands),
        all_requests=sum(demand.all_requests for demand in demands),
        activations=sum(demand.activations for demand in demands),
        images=sum(demand.images for demand in demands),
    )


def format_bytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if abs(size) >= 2**30 else f"{size / 2**20:.1f} MiB"


def require_room_for_weights(size: int, memory: Memory) -> None:
    if size > memory.free:
        raise PluginError(
            f"The model's weights need {format_bytes(size)}, but {format_bytes(memory.free)} of "
            f"{format_bytes(memory.total)} is free. Free some memory, raise the container's "
            "limit, or use a smaller model or a 16-bit --dtype."
        )


def require_room_for_cache(size: int, flag: str, memory: Memory, demand: CacheDemand) -> None:
    """Check a cache size that the user chose with `flag`."""
    room = memory.free - demand.activations
    if size > room:
        raise PluginError(
            f"{flag} asks for a KV cache of {format_bytes(size)}, but only "
            f"{format_bytes(max(room, 0))} is free after the weights and activations. "
            f"Lower it, or leave it out.{_advice_on_images(demand)}"
        )


def require_room_for_steps(memory: Memory, demand: CacheDemand) -> None:
    """The check for a model that has no cache."""
    if demand.activations > memory.free:
        raise PluginError(
            f"A step needs {format_bytes(demand.activations)} for activations, but "
            f"{format_bytes(memory.free)} is left after the weights. Lower "
            "--max-num-batched-tokens and --max-model-len, or allow more memory."
            + _advice_on_images(demand)
        )


def cache_budget(
    memory: Memory, demand: CacheDemand, *, utilization: float | None, shared: bool
) -> int:
    """Chooses the cache's size. `utilization` is the share of memory that this process may hold."""
    room = memory.free - demand.activations
    if utilization is None:
        share = _SHARE_OF_HOST_MEMORY if shared else _SHARE_OF_DEVICE_MEMORY
        budget = max(int(room * share), min(demand.one_request, room))
    else:
        budget = int(memory.total * utilization) - memory.own - demand.activations
    budget = min(budget, demand.all_requests)
    if utilization is not None:
        require_room_for_cache(budget, f"--gpu-memory-utilization {utilization}", memory, demand)
    return budget


def require_one_request_fits(budget: int, demand: CacheDemand, max_model_len: int) -> None:
    if budget < demand.one_request:
        raise PluginError(
            f"One request of {max_model_len} tokens needs {format_bytes(demand.one_request)} of KV "
            f"cache, but {format_bytes(max(budget, 0))} is left after the weights and "
            f"{format_bytes(demand.activations)} of activations. Lower --max-model-len (-1 takes "
            "the longest that fits) or --max-num-batched-tokens, or allow more memory."
            + _advice_on_images(demand)
        )


def _advice_on_images(demand: CacheDemand) -> str:
    """The largest image can take gigabytes, and no flag that limits text makes it smaller."""
    if not demand.images:
        return ""
    return (
        f" Images and videos take {format_bytes(demand.images)} of the activations. To shrink "
        "that, serve text alone with --language-model-only, leave out a modality with "
        "--limit-mm-per-prompt '{\"video\": 0}', or limit an image's size with "
        "--mm-processor-kwargs '{\"max_pixels\": 262144}' where the model has that option. "
        "--skip-mm-profiling sets nothing aside for them."
    )

"""Sums tensors across ranks, in an order that does not depend on the batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import GroupCoordinator
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from backend_plugin.core.device import Collectives
from backend_plugin.core.log import logger
from backend_plugin.host.current import current_device

# A device may not import vLLM, and so takes the base of its own communicator from here.
__all__ = ["DeviceCommunicatorBase", "OrderedCommunicator", "is_replayable"]

_DEFAULT_TIMEOUT_SECONDS = 1800  # gloo's
# Up to this size, one round of whole tensors is quicker than two rounds of slices.
_ONE_ROUND_BYTES = 256 * 2**10


class OrderedCommunicator(DeviceCommunicatorBase):
    """Adds the ranks' tensors in the order of the ranks, which keeps batch invariance.

    gloo's own all-reduce passes slices around a ring, so a row's place in the batch would decide
    the order of its sum. It also hands each call to another thread, which costs two wake-ups.
    """

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.quick: Collectives | None = None
        connect = getattr(current_device(), "connect_ranks", None)
        if connect and self.unique_name.startswith("tp"):
            config = get_current_vllm_config_or_none()
            timeout = config and config.parallel_config.distributed_timeout_seconds
            self.quick = connect(
                self.rank_in_group, self._gather_object, timeout or _DEFAULT_TIMEOUT_SECONDS
            )
            way = "shared memory" if self.quick else "gloo, since they cannot share memory"
            logger.info("The tensor-parallel ranks exchange tensors over %s.", way)

    def all_reduce(self, input_: Tensor) -> Tensor:
        if self.quick and (total := self.quick.all_reduce(input_)) is not None:
            return total
        own, ranks = input_.contiguous(), self.world_size
        if ranks == 2 or own.nbytes <= _ONE_ROUND_BYTES:
            return _sum_in_order(self._exchange([own] * ranks))
        mine = _sum_in_order(self._exchange(own.view(-1).tensor_split(ranks)))
        total = torch.empty_like(own)
        slices = total.view(-1).tensor_split(ranks)
        slices[self.rank_in_group].copy_(mine)
        self._swap([mine] * ranks, slices)
        return total

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        if self.quick and (whole := self.quick.all_gather(input_, dim)) is not None:
            return whole
        return torch.cat(self._exchange([input_.contiguous()] * self.world_size), dim)

    def _gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.world_size
        torch.distributed.all_gather_object(values, value, self.cpu_group)
        return values

    def _exchange(self, outgoing: Sequence[Tensor]) -> list[Tensor]:
        """Send each rank its tensor. Returns what each rank had for this one."""
        own = outgoing[self.rank_in_group]
        incoming = [
            own if rank == self.rank_in_group else torch.empty_like(own)
            for rank in range(self.world_size)
        ]
        self._swap(outgoing, incoming)
        return incoming

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        peers = [rank for rank in range(self.world_size) if rank != self.rank_in_group]
        pending = [self.device_group.recv([incoming[peer]], peer, 0) for peer in peers]
        pending += [self.device_group.send([outgoing[peer]], peer, 0) for peer in peers]
        for transfer in pending:
            transfer.wait()


def is_replayable(group: GroupCoordinator) -> bool:
    """Whether a replay would cover the tensors that the group's ranks send each other."""
    return group.world_size == 1 or bool(getattr(group.device_communicator, "quick", None))


def _sum_in_order(parts: Sequence[Tensor]) -> Tensor:
    """More than two 16-bit parts are added in float32, so that the sum is rounded only once."""
    first, second, *others = parts
    widened = first.float() if others and first.dtype in (torch.bfloat16, torch.float16) else first
    total = widened + second
    for part in others:
        total += part
    return total.to(first.dtype)

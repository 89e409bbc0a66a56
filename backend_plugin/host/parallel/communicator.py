"""Sums tensors across ranks over gloo, in an order that does not depend on the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

# Up to this size, one round of whole tensors is quicker than two rounds of slices.
_ONE_ROUND_BYTES = 256 * 2**10


class OrderedCommunicator(DeviceCommunicatorBase):
    """Adds the ranks' tensors in the order of the ranks, which keeps batch invariance.

    gloo's own all-reduce passes slices around a ring, so a row's place in the batch would decide
    the order of its sum. It also hands each call to another thread, which costs two wake-ups.
    """

    def all_reduce(self, input_: Tensor) -> Tensor:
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
        return torch.cat(self._exchange([input_.contiguous()] * self.world_size), dim)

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


def _sum_in_order(parts: Sequence[Tensor]) -> Tensor:
    """More than two 16-bit parts are added in float32, so that the sum is rounded only once."""
    first, second, *others = parts
    widened = first.float() if others and first.dtype in (torch.bfloat16, torch.float16) else first
    total = widened + second
    for part in others:
        total += part
    return total.to(first.dtype)

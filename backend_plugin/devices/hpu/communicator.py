"""Collectives over HCCL."""

from typing import Any

from torch import Tensor

from backend_plugin.devices.hpu.platform import HpuPlatform
from backend_plugin.host.parallel.communicator import DeviceCommunicatorBase


class HpuCommunicator(DeviceCommunicatorBase):
    """Submits what lazy mode has collected before each collective.

    Intel's own plugin does so to avoid a fault in the bridge's lazy collectives.
    """

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._bridge = HpuPlatform.hpu_device().bridge

    def all_reduce(self, input_: Tensor) -> Tensor:
        self._bridge.mark_step()
        return super().all_reduce(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        self._bridge.mark_step()
        return super().all_gather(input_, dim)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        self._bridge.mark_step()
        return super().reduce_scatter(input_, dim)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        self._bridge.mark_step()
        return super().gather(input_, dst, dim)

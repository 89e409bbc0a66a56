"""The operations that move a step's small tensors between the host and the device."""

from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor


class TransferOps(Protocol):
    """A part of `Ops`. With `Capabilities.asynchronous`, neither makes the host wait."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Return `array` on the device. It may share memory, so neither is changed afterwards."""

    def download(self, tensor: Tensor) -> Tensor:
        """Return a copy in CPU memory, which may be read once a later `Device.fence` has passed."""

"""What the Ascend ops share."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from backend_plugin.core.log import warn_once
from backend_plugin.devices.npu import vendor
from backend_plugin.devices.reference.ops import ReferenceOps

HALF_PRECISION = (torch.bfloat16, torch.float16)
KERNEL_BLOCK = 128  # the one block size that all of the attention ops' rules allow


class VendorOps(ReferenceOps):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.torch_npu: Any = vendor.load()
        self.trials: dict[str, bool] = {}  # whether each has passed, once `run_trials` has run

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device, array.dtype.type)

    def failed(self, trial: str) -> str | None:
        """The obstacle, unless the ops of that start-up trial work."""
        return None if self.trials[trial] else f"a CANN that fails the start-up trial {trial}"


def takes_plain_path(op: str, obstacle: str | None) -> bool:
    """Whether `obstacle` rules out the vendor's op. If so, the user is warned once."""
    if obstacle:
        warn_once(f"On Ascend, {op} runs in plain torch, which is slower, because of {obstacle}.")
    return bool(obstacle)


def upload(values: ArrayLike, device: torch.device, dtype: type[np.generic] = np.int64) -> Tensor:
    """From pinned memory, since torch_npu waits for the chip in a copy from any other."""
    if vendor.load().npu.is_current_stream_capturing():
        raise RuntimeError("A graph would repeat this step's values in every later step.")
    pinned = torch.from_numpy(np.ascontiguousarray(values, dtype)).pin_memory()
    return pinned.to(device, non_blocking=True)

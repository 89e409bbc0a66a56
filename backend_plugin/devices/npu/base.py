"""What the Ascend ops share."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from backend_plugin.core.log import warn_once
from backend_plugin.devices.npu import vendor
from backend_plugin.devices.npu.trials import Support, try_ops
from backend_plugin.devices.reference.ops import ReferenceOps

HALF_PRECISION = (torch.bfloat16, torch.float16)


class VendorOps(ReferenceOps):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.torch_npu: Any = vendor.load()

    @cached_property
    def support(self) -> Support:
        """Which ops work here. They are tried on first use, because that claims the chip."""
        return try_ops(self.device)


def takes_plain_path(op: str, obstacle: str | None) -> bool:
    """Whether `obstacle` rules out the vendor's op. If so, the user is warned once."""
    if obstacle:
        warn_once(f"On Ascend, {op} runs in plain torch, which is slower, because of {obstacle}.")
    return bool(obstacle)


def upload(values: ArrayLike, device: torch.device, dtype: type[np.integer] = np.int64) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, dtype)).to(device)

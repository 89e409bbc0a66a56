"""Builds a step's attention mask, for devices whose kernels take one. The CPU's does not."""

import torch
from torch import Tensor

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.masks import compressed_mask, full_mask
from backend_plugin.core.plan import StepPlan


def step_mask(step: StepPlan, dtype: torch.dtype, device: torch.device, window: int = 0) -> Tensor:
    """Returns the compressed or the full mask, whichever the vendor's installed software takes.

    The compressed mask is the same in every step, so with it the kernel must apply `window` itself.
    """
    if gate_is_open("compressed_splitfuse_mask"):
        return compressed_mask(dtype, device)
    positions, seq_lens = torch.from_numpy(step.positions), step.seq_lens.tolist()
    return full_mask(positions, seq_lens, dtype, window=window, device=device)

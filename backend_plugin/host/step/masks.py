"""The mask of a whole step, for a device's `plan_attention`. The CPU's kernel needs none."""

import torch
from torch import Tensor

from backend_plugin.compat.patching import patch_is_active
from backend_plugin.core.masks import compressed_mask, full_mask
from backend_plugin.core.plan import StepPlan


def step_mask(step: StepPlan, dtype: torch.dtype, device: torch.device, window: int = 0) -> Tensor:
    """In the form that the stack takes. With the compressed one, the kernel applies `window`."""
    if patch_is_active("compressed_splitfuse_mask"):
        return compressed_mask(dtype, device)
    positions, seq_lens = torch.from_numpy(step.positions), step.seq_lens.tolist()
    return full_mask(positions, seq_lens, dtype, window=window, device=device)

"""How a kernel refuses what the vendor's documentation rules out."""

import torch

HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)


class BeyondLimits(RuntimeError):
    """As CANN, a kernel refuses with a RuntimeError."""


def require(condition, limit):
    if not condition:
        raise BeyondLimits(limit)


def require_contiguous(*tensors):
    require(all(tensor.is_contiguous() for tensor in tensors), "contiguous tensors")


def require_dtype(dtypes, *tensors):
    found = {tensor.dtype for tensor in tensors}
    require(len(found) == 1 and found <= set(dtypes), f"one dtype among {dtypes}, not {found}")

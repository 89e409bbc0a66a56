"""Comparisons that know each dtype's precision."""

import torch
from hypothesis import strategies as st

from backend_plugin.conformance.rig import random_tensor

__all__ = ["DTYPES", "assert_close", "assert_same_bits", "dtypes", "random_tensor"]

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
dtypes = st.sampled_from(DTYPES)

# About two roundings of a value near 1.
_TOLERANCE = {torch.bfloat16: 1.2e-2, torch.float16: 1.5e-3, torch.float32: 2e-5}


def assert_close(actual, expected):
    tolerance = _TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

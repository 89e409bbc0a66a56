"""Comparisons that know each dtype's precision."""

import torch
from hypothesis import strategies as st

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
dtypes = st.sampled_from(DTYPES)

# About two roundings of a value near 1.
_TOLERANCE = {torch.bfloat16: 1.2e-2, torch.float16: 1.5e-3, torch.float32: 2e-5}


def assert_close(actual, expected):
    tolerance = _TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def random_tensor(*shape, dtype, seed=0, scale=1.0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)

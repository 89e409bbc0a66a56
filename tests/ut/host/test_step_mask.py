"""Attention under either form of mask equals the C++ op, which has none."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from backend_plugin.compat.patching import REGISTRY
from backend_plugin.compat.versions import is_open
from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.host.step.masks import step_mask
from tests.support.attention import Sequences
from tests.support.numerics import assert_close
from tests.support.patches import forced

PATCH = "compressed_splitfuse_mask"


def full_kernel(mask, first_row, new, length):
    """These two stand in for kernels that take one form each, and say what a request sees."""
    assert len(mask) != 2048, "the other form of mask"
    return mask[first_row : first_row + new, :length]


def compressed_kernel(mask, first_row, new, length):
    assert mask.shape == (2048, 2048), "the other form of mask"
    return torch.cat([torch.zeros(new, length - new), mask[:new, :new]], 1)


def check(requests, kernel, window=0):
    ops, counts = CpuDevice().ops, [new for _, new in requests]
    sequences = Sequences([cached + new for cached, new in requests], torch.float32)
    spans = {index: (cached, cached + new) for index, (cached, new) in enumerate(requests)}
    step = sequences.plan(ops, spans).step
    mask, rows = step_mask(step, torch.float32, torch.device("cpu"), window), []
    for fused, new, first_row in zip(sequences.tensors, counts, step.query_starts, strict=False):
        query, key, value = (x.transpose(0, 1) for x in sequences.split(fused))
        seen = kernel(mask, first_row, new, len(fused))
        rows.append(
            scaled_dot_product_attention(query[:, -new:], key, value, seen, enable_gqa=True)
        )
    expected = sequences.attend_last(ops, counts, sequences.options(window=window))
    assert_close(torch.cat(rows, 1).transpose(0, 1), expected)


mixed_steps = st.lists(
    st.tuples(st.sampled_from([0, 16, 37, 2100]), st.sampled_from([1, 4, 30])),
    min_size=1,
    max_size=3,
)


@given(requests=mixed_steps, window=st.sampled_from([0, 9]))
def test_the_full_mask(requests, window):
    check(requests, full_kernel, window)


def test_the_compressed_mask():
    with forced(PATCH, True):
        given(mixed_steps)(lambda requests: check(requests, compressed_kernel))()


@pytest.mark.parametrize(("gate", "kernel"), [(True, full_kernel), (False, compressed_kernel)])
def test_the_gate_forced_the_wrong_way_fails(gate, kernel):
    with forced(PATCH, gate), pytest.raises(AssertionError, match="the other form of mask"):
        check([(5, 2)], kernel)


@pytest.mark.parametrize(
    ("cann", "compressed"),
    [
        (None, False),
        ("not known", False),
        ("8.0.T13", False),
        ("8.2.RC1", False),
        ("8.3.RC1", True),
        ("8.3.RC1.alpha001", True),
        ("8.5.0", True),
        ("10.0", True),
    ],
)
def test_cann_is_compared_as_a_version(cann, compressed):
    with mock.patch("torch.version.cann", cann, create=True):
        assert is_open(REGISTRY.outcomes[PATCH].declaration.gate) == compressed

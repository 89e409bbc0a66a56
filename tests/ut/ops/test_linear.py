import math
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.devices.cpu.huge_pages import HugePages
from backend_plugin.devices.cpu.ops import CpuOps
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes, random_tensor

# Around the edges of pairs, panels, strips and chunks.
output_sizes = st.sampled_from([1, 15, 16, 17, 64, 83, 200])
input_sizes = st.sampled_from([1, 2, 7, 64, 257, 513])
leading = st.sampled_from([(), (0,), (1,), (2,), (3,), (4,), (5,), (6,), (7,), (3, 5), (50,)])


def random_weight(*shape, dtype):
    return random_tensor(*shape, dtype=dtype, seed=1, scale=shape[-1] ** -0.5)


@settings(max_examples=60)
@given(
    dtype=dtypes,
    rows=leading,
    outputs=output_sizes,
    inputs=input_sizes,
    biased=st.booleans(),
    threads=st.sampled_from([1, 3]),
)
def test_linear(ops, reference, dtype, rows, outputs, inputs, biased, threads):
    torch.set_num_threads(threads)
    x = random_tensor(*rows, inputs + 3, dtype=dtype)[..., :inputs]
    weight = random_weight(outputs, inputs, dtype=dtype)
    bias = random_tensor(outputs, dtype=dtype, seed=2) if biased else None
    expected = reference.linear(x, reference.prepare_linear(weight, bias))
    assert_close(ops.linear(x, ops.prepare_linear(weight, bias)), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_is_the_same_in_any_batch_and_thread_count(ops, reference, dtype):
    """The whole batch takes several blocks of rows and several slabs of inputs."""
    x, weight = random_tensor(250, 1101, dtype=dtype), random_weight(70, 1101, dtype=dtype)
    prepared = ops.prepare_linear(weight, None)
    torch.set_num_threads(1)
    whole = ops.linear(x, prepared)
    assert_close(whole, reference.linear(x, reference.prepare_linear(weight, None)))
    for rows, threads in [(1, 1), (1, 5), (2, 2), (3, 3), (5, 2), (8, 7), (49, 2)]:
        torch.set_num_threads(threads)
        assert_same_bits(ops.linear(x[-rows:], prepared), whole[-rows:])


@pytest.mark.parametrize("bits", [None, 8])
def test_rows_that_change_in_place_are_staged_again(ops, bits):
    """A thread keeps its copy of the rows from task to task, but never from call to call."""
    torch.set_num_threads(3)
    x, weight = random_tensor(13, 512, dtype=DTYPES[0]), random_weight(900, 512, dtype=DTYPES[0])
    prepare = ops.prepare_integer_linear if bits else ops.prepare_linear
    prepared = prepare(ops.quantize(weight, bits) if bits else weight, None)
    before = ops.linear(x, prepared)
    assert_same_bits(ops.linear(x.mul_(2), prepared), before * 2)


def test_two_rows_that_take_several_slabs(ops, reference):
    x, weight = (
        random_tensor(2, 33000, dtype=torch.float16),
        random_weight(70, 33000, dtype=torch.float16),
    )
    torch.set_num_threads(1)
    expected = reference.linear(x, reference.prepare_linear(weight, None))
    assert_close(ops.linear(x, ops.prepare_linear(weight, None)), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_stays_in_its_own_row_and_output(ops, dtype):
    x, weight = torch.ones(3, 5, dtype=dtype), torch.ones(20, 5, dtype=dtype)
    ops.linear(x.new_full((3, 6), math.nan), ops.prepare_linear(x.new_ones(20, 6), None))
    x[1, 0] = weight[17, 4] = math.nan
    out = ops.linear(x, ops.prepare_linear(weight, None))
    assert_same_bits(out.isnan(), x.isnan().any(1)[:, None] | weight.isnan().any(1))


@given(dtype=dtypes, outputs=output_sizes, inputs=input_sizes, rows=leading, wide=st.booleans())
def test_weight_rows_returns_what_was_packed(ops, dtype, outputs, inputs, rows, wide):
    weight = random_weight(outputs, inputs, dtype=dtype)
    indices = (torch.arange(math.prod(rows)) * 7 - 1).view(rows) % outputs
    actual = ops.weight_rows(ops.prepare_linear(weight, None), indices if wide else indices.int())
    assert_same_bits(actual, weight[indices])


@given(
    dtype=dtypes,
    tokens=st.sampled_from([0, 1, 9]),
    heads=st.sampled_from([1, 3]),
    outputs=output_sizes,
    inputs=input_sizes,
)
def test_head_linear(ops, reference, dtype, tokens, heads, outputs, inputs):
    x = random_tensor(heads, tokens, inputs + 1, dtype=dtype)[..., :inputs].transpose(0, 1)
    weight = random_weight(heads, outputs, inputs, dtype=dtype).mT.contiguous().mT
    expected = reference.head_linear(x, reference.prepare_head_linear(weight))
    assert_close(ops.head_linear(x, ops.prepare_head_linear(weight)), expected)


def test_packed_weights_share_pages_but_no_bytes():
    """The middle ones overflow a region, and the last gets one of its own."""
    pages, sizes = HugePages(), [0, 3, *[13 * 2**20 + 1] * 6, 17 * 2**20]
    tensors = [pages.empty((size,), torch.uint8).fill_(index) for index, size in enumerate(sizes)]
    del pages
    for index, tensor in enumerate(tensors):
        assert tensor.data_ptr() % 64 == 0
        assert (tensor == index).sum() == sizes[index]


def test_the_original_weight_is_not_kept():
    weight = torch.ones(3, 4)
    storage = weakref.ref(weight.untyped_storage())
    prepared = CpuOps(torch.ops.backend_plugin).prepare_linear(weight, None)
    del weight
    assert storage() is None
    assert prepared.panels.sum() == 12

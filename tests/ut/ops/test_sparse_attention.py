import math

import pytest
import torch

from backend_plugin.conformance import sparse_cases
from tests.support.attention import Latents, Sequences
from tests.support.numerics import DTYPES, assert_close, assert_same_bits


class IndexKeys(sparse_cases.IndexKeys, Sequences):
    pass


class SparseLatents(sparse_cases.SparseLatents, Sequences):
    pass


# The lengths, and how many of each request's tokens are new. They cross the number of keys that
# are chosen, a tile, and the keys of one task.
LENGTHS, NEW = [1, 30, 130, 1030], [1, 12, 3, 2]


@pytest.mark.parametrize(("dtype", "heads"), [*zip(DTYPES, (7, 1, 4), strict=True)])
def test_the_choice_is_the_references_even_among_equal_scores(ops, reference, dtype, heads):
    torch.set_num_threads(3)
    keys = IndexKeys(LENGTHS, dtype, 1, heads, 34, 34, block_size=48, count=21)
    expected = keys.attend_last(reference, NEW, keys.options())
    assert torch.equal(keys.attend_last(ops, NEW, keys.options()), expected)


def test_a_key_that_is_nan_is_chosen_last(ops):
    keys = IndexKeys([9], torch.float32, 1, 2, 4, 4, count=8)
    keys.tensors[0][3] = math.nan
    assert keys.attend_last(ops, [1], keys.options()).tolist() == [[0, 1, 2, 4, 5, 6, 7, 8]]


@pytest.mark.parametrize(("dtype", "count"), [*zip(DTYPES, (21, 70, 600), strict=True)])
def test_attention_matches_the_reference_with_the_same_bits_in_any_batch(
    ops, reference, dtype, count
):
    latents = SparseLatents(LENGTHS, dtype, 1, 5, 34, 17, block_size=48, count=count)
    torch.set_num_threads(3)
    together = latents.attend_last(ops, NEW, latents.options())
    assert_close(together, latents.attend_last(reference, NEW, latents.options()))
    torch.set_num_threads(1)
    last_rows = torch.tensor(NEW).cumsum(0) - 1
    assert_same_bits(latents.attend_last(ops, [1] * 4, latents.options()), together[last_rows])


def test_choosing_every_key_gives_the_bits_of_dense_attention(ops):
    sizes = ([70], torch.bfloat16, 1, 4, 24, 16)
    dense, sparse = Latents(*sizes), SparseLatents(*sizes, count=70)
    assert_same_bits(*(one.attend_last(ops, [9], one.options()) for one in (sparse, dense)))

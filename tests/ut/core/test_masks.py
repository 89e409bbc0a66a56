import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.masks import compressed_mask, full_mask

HIDDEN = {
    torch.bool: True,
    torch.int8: 1,
    torch.bfloat16: -10000,
    torch.float16: -math.inf,
    torch.float32: -math.inf,
}


@given(
    requests=st.lists(st.tuples(st.integers(0, 20), st.integers(1, 6)), max_size=4),
    window=st.sampled_from([0, 1, 5]),
    dtype=st.sampled_from(list(HIDDEN)),
    wrap=st.sampled_from([list, torch.tensor]),
)
def test_the_full_mask_is_its_definition(requests, window, dtype, wrap):
    positions = [cached + offset for cached, new in requests for offset in range(new)]
    lengths = [cached + new for cached, new in requests]
    mask = full_mask(wrap(positions), wrap(lengths), dtype, window=window)
    fill = torch.tensor(HIDDEN[dtype]).to(dtype).item()
    assert mask.shape == (len(positions), max(lengths, default=0))
    assert mask.tolist() == [
        [0 if 0 <= query - key < (window or math.inf) else fill for key in range(max(lengths))]
        for query in positions
    ]


def test_a_length_beyond_the_compressed_size():
    mask = full_mask([4998, 4999], [5000], torch.bool)
    assert mask.nonzero().tolist() == [[0, 4999]]


def test_the_compressed_mask_hides_what_lies_above_the_diagonal():
    assert torch.equal(
        compressed_mask(torch.int8), torch.ones(2048, 2048, dtype=torch.int8).triu(1)
    )

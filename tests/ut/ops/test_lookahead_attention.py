import pytest
import torch

from backend_plugin.conformance import lookahead_cases
from tests.support.attention import Sequences
from tests.support.numerics import assert_close, assert_same_bits
from tests.support.refusals import assert_each_fault_is_refused, ints


class SequencesWithImages(lookahead_cases.SequencesWithImages, Sequences):
    pass


@pytest.mark.parametrize(
    ("dtype", "variant"),
    [(torch.bfloat16, {"window": 9}), (torch.float32, {"sinks": True, "alibi": True})],
)
def test_images_across_tiles_and_segments_in_any_batch(ops, reference, dtype, variant):
    images = (range(1, 4), range(440, 530))
    sequences = SequencesWithImages([535, 6], dtype, 1, 3, 8, 8, images=images)
    options = sequences.options(**variant)
    torch.set_num_threads(3)
    whole = sequences.attend_last(ops, [100, 6], options)
    assert_close(whole, sequences.attend_last(reference, [100, 6], options))
    torch.set_num_threads(1)
    after_a_hit_in_the_image = sequences.attend_last(ops, [39, 6], options)
    assert_same_bits(after_a_hit_in_the_image, whole[-45:])


def test_a_bad_lookahead_is_refused(native):
    def valid():
        return {
            "out": torch.zeros(4, 1, 8),
            "query": torch.ones(4, 1, 8),
            "cache": torch.ones(3, 1, 16, 16),
            "lookahead": ints(2, 1, 0, 0),
            "block_table": ints([1], [2]),
            "query_starts": ints(0, 3, 4),
            "seq_lens": ints(5, 1),
            "scale": 1.0,
            "window": 0,
            "soft_cap": 0.0,
            "sinks": None,
            "alibi_slopes": None,
        }

    faults = [
        ("lookahead", ints(2, 1, 1, 0), "the 0 tokens that follow in the request, not 1"),
        ("lookahead", ints(-1, 0, 0, 0), "not -1"),
        ("lookahead", ints(2, 0, 0, 0), "as far as the token before it"),
        ("lookahead", ints(0, 0, 0), "lookahead must be int32"),
    ]
    assert_each_fault_is_refused(native.lookahead_attention.default, valid, faults)

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.core.sampling import Draw, Penalties
from backend_plugin.devices.reference.sampling import token_weights
from tests.support.numerics import assert_same_bits, random_tensor
from tests.support.refusals import assert_each_fault_is_refused, ints

# Around the edges of vectors and blocks, and more than the search for a cutoff copies at once.
vocabularies = st.sampled_from([1, 7, 256, 257, 5000, 20011])


def logits_of(rows, vocabulary, spread=3.0, seed=0, dtype=torch.float32):
    return random_tensor(rows, vocabulary, dtype=dtype, seed=seed, scale=spread).float()


@settings(max_examples=60)
@given(
    vocabulary=vocabularies,
    seed=st.integers(0, 99),
    spread=st.sampled_from([0.0, 0.3, 2.0, 8.0]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),  # the first gives many ties
    draw=st.builds(
        Draw,
        st.sampled_from([1e-5, 0.7, 1.0, 50.0]),
        st.sampled_from([0, 0, 1, 50, 3000, 10**9]),
        st.sampled_from([1e-6, 0.3, 0.95, 1.0]),
        st.sampled_from([0.0, 0.0, 0.01, 1.0]),
    ),
    banned=st.booleans(),
)
def test_a_random_number_gives_the_references_token_up_to_rounding(
    ops, vocabulary, seed, spread, dtype, draw, banned
):
    row = logits_of(1, vocabulary, spread, seed, dtype)
    row[0, 1::2] -= math.inf if banned else 0
    uniforms = torch.tensor([0, 0.1, 0.37, 0.9, 1 - 2**-24])
    logits, draws = row.repeat(5, 1), [draw._replace(uniform=one) for one in uniforms.tolist()]
    tokens, best = ops.choose_tokens(logits, draws, keep_processed=True)

    truth = token_weights(row.double(), [draw])[0]
    truth /= truth.sum()
    assert (logits[0].double().softmax(0) - truth).abs().sum() < 1e-3
    above = truth.cumsum(0)[tokens]
    assert ((above - truth[tokens] - 1e-3 <= uniforms) & (uniforms <= above + 1e-3)).all()
    assert logits[0, tokens].isfinite().all()
    assert (best == row.max()).all()


def test_a_seed_gives_the_tokens_of_the_reference_in_any_batch(ops, reference):
    logits = logits_of(48, 3000)
    kinds = [Draw(), Draw(0.8), Draw(1, top_k=20), Draw(1, top_p=0.9), Draw(1.2, 99, 0.9, 0.02)]
    draws = [kinds[row % 5]._replace(uniform=row * 0.618 % 1) for row in range(48)]
    torch.set_num_threads(3)
    together = ops.choose_tokens(logits, draws)
    assert_same_bits(together, reference.choose_tokens(logits, draws))
    assert_same_bits(ops.choose_tokens(logits[44:], draws[44:])[0], together[0][44:])


@pytest.mark.parametrize("draw", [Draw(), Draw(1, uniform=0.7), Draw(1, 3, 0.5, 0.1, 1.0)])
def test_broken_rows_show_in_their_best_logit(ops, draw):
    logits = logits_of(5, 600)
    logits[0, 599], logits[1], logits[2, 300] = math.nan, -math.inf, math.inf
    logits[3, 5], logits[3, 517], logits[4] = -math.inf, math.inf, -math.inf
    logits[4, 598] = -3e38
    tokens, best = ops.choose_tokens(logits, [draw] * 5)
    assert all(0 <= token < 600 for token in tokens[:2])
    assert tokens[2:].tolist() == [300, 517, 598]
    torch.testing.assert_close(best, logits.amax(1), equal_nan=True)


@given(vocabulary=vocabularies, spare_words=st.sampled_from([-1, 0, 2]))
def test_mask_logits(ops, reference, vocabulary, spare_words):
    size = max(1, -(-vocabulary // 32) + spare_words)
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (2, size), np.int32)
    results = [logits_of(3, vocabulary) for _ in range(2)]
    for implementation, logits in zip((ops, reference), results, strict=True):
        implementation.mask_logits(logits, {2: words[0], 0: words[1]})
    assert_same_bits(*results)


@given(
    vocabulary=vocabularies,
    count=st.sampled_from([0, 1, 600]),
    repetition=st.sampled_from([1e-30, 1.0, 1.3, 1e30]),
)
def test_penalise_logits(ops, reference, vocabulary, count, repetition):
    tokens = np.random.default_rng(0).permutation(vocabulary)[:count]
    seen = np.stack([tokens, tokens % 3], 1).astype(np.int32)
    penalties = {2: Penalties(seen, repetition, 0.25, -0.5), 0: Penalties(seen[1:], 2, 0, 0)}
    results = [logits_of(3, vocabulary, 1e4) for _ in range(2)]
    for implementation, logits in zip((ops, reference), results, strict=True):
        logits[:, ::5] = -math.inf
        implementation.penalise_logits(logits, penalties)
    torch.testing.assert_close(*results, rtol=1e-6, atol=0)


def test_bad_arguments_are_refused(native):
    def rows(**others):
        return lambda: {"logits": torch.ones(3, 40), "rows": ints(0, 2), **others}

    faults = [("rows", ints(*pair), "rows must ascend") for pair in ((1, 1), (0, 3), (-1, 0))]
    masks = rows(bitmasks=torch.ones(2, 2).int())
    assert_each_fault_is_refused(native.mask_logits.default, masks, faults)

    seen = rows(starts=ints(0, 1, 2), seen=torch.ones(2, 2).int(), penalties=torch.ones(2, 3))
    faults += [
        ("starts", ints(0, 3, 2), "starts must rise"),
        ("penalties", torch.zeros(2, 3), "above 0"),
        ("logits", torch.ones(3, 40).half(), "logits must be float32"),
    ]
    assert_each_fault_is_refused(native.penalise_logits.default, seen, faults)

    def choice():
        outputs = {"tokens": torch.zeros(2).long(), "best": torch.zeros(2)}
        return {**outputs, "logits": torch.ones(2, 9), "draws": torch.ones(2, 5), "keep": False}

    faults = [
        ("draws", torch.full((2, 5), 2.0), "top_p must be from 0 to 1"),
        ("draws", torch.full((2, 5), -1.0), "temperature must be"),
        ("logits", torch.ones(2, 0), "must have from 1 to"),
    ]
    assert_each_fault_is_refused(native.choose_tokens.default, choice, faults)

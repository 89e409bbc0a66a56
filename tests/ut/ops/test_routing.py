import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.ops import Routing
from tests.support.numerics import assert_close, assert_same_bits, dtypes, random_tensor
from tests.support.refusals import assert_each_fault_is_refused

# The experts, the choices, the groups and how many of them are kept.
shapes = st.sampled_from(
    [(1, 1, 1, 1), (6, 6, 1, 1), (37, 3, 1, 1), (128, 8, 8, 3), (12, 2, 12, 5)]
)


@given(
    dtype=dtypes,
    tokens=st.sampled_from([0, 1, 70]),
    shape=shapes,
    softmax=st.booleans(),
    biased=st.booleans(),
    renormalize=st.booleans(),
)
def test_choose_experts(ops, reference, dtype, tokens, shape, softmax, biased, renormalize):
    experts, choices, *groups = shape
    order = random_tensor(tokens, experts, dtype=torch.float32).argsort(1)
    logits = (order / 32 - 3).to(dtype)  # distinct, since the reference breaks ties at will
    bias = random_tensor(experts, dtype=torch.float32, seed=1) - 1 if biased else None
    routing = Routing(choices, softmax, bias, *groups, renormalize, 2.5)
    chosen, weights = ops.choose_experts(logits, routing)
    true_chosen, true_weights = reference.choose_experts(logits, routing)
    assert_same_bits(chosen, true_chosen)
    assert_close(weights, true_weights)
    assert_same_bits(ops.choose_experts(logits[-1:], routing), (chosen[-1:], weights[-1:]))


def test_the_earliest_expert_wins_a_tie_and_a_nan_shows_in_the_weights(ops):
    logits = torch.zeros(4, 40)
    logits[0, [35, 18, 2]] = 1
    logits[1, 20], logits[2] = math.nan, math.nan
    logits[3, :38] = -math.inf
    for softmax in (True, False):
        chosen, weights = ops.choose_experts(logits, Routing(4, softmax))
        assert chosen[[0, 3]].tolist() == [[2, 18, 35, 0], [38, 39, 0, 1]]
        assert all(len(set(row)) == 4 and set(row) <= set(range(40)) for row in chosen.tolist())
        assert weights.isnan().any(1).tolist() == [False, True, True, False]


def test_bad_arguments_are_refused(native):
    def valid():
        outputs = {"chosen": torch.zeros(3, 2).long(), "weights": torch.zeros(3, 2)}
        settings = {"softmax": True, "groups": 2, "kept_groups": 1, "renormalize": True}
        return {**outputs, "logits": torch.ones(3, 8), "bias": None, **settings, "scale": 1.0}

    faults = [
        ("chosen", torch.zeros(3, 9).long(), "cannot choose 9 of 8"),
        ("weights", torch.zeros(2, 2), "weights must be"),
        ("bias", torch.zeros(7), "bias must be"),
        ("groups", 3, "cannot form 3 equal groups"),
        ("groups", 0, "cannot form 0 equal groups"),
        ("kept_groups", 3, "from 1 to 2"),
    ]
    assert_each_fault_is_refused(native.choose_experts.default, valid, faults)

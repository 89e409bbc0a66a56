import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.core.ops import ExpertActivation, Experts
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes, random_tensor

EXPERTS = 5


def random_experts(hidden, inner, dtype, activation=ExpertActivation.SILU, biased=True):
    up_size = inner if activation is ExpertActivation.RELU_SQUARED else 2 * inner
    return Experts(
        random_tensor(EXPERTS, up_size, hidden, dtype=dtype, seed=1, scale=hidden**-0.5),
        random_tensor(EXPERTS, hidden, inner, dtype=dtype, seed=2, scale=0.3 * inner**-0.5),
        random_tensor(EXPERTS, up_size, dtype=dtype, seed=3, scale=0.3) if biased else None,
        random_tensor(EXPERTS, hidden, dtype=dtype, seed=4, scale=0.3) if biased else None,
        activation,
    )


def route(tokens, choices):
    scores = random_tensor(tokens, EXPERTS, dtype=torch.float32, seed=5).softmax(1)
    weights, chosen = scores.topk(choices)
    return chosen, weights


def mix(ops, x, experts, *routing):
    return ops.mix_experts(x, ops.prepare_experts(experts), *routing)


@settings(max_examples=40)
@given(
    dtype=dtypes,
    tokens=st.sampled_from([0, 1, 2, 30]),
    hidden=st.sampled_from([1, 16, 75]),
    inner=st.sampled_from([1, 7, 32, 41]),
    choices=st.sampled_from([1, 2, EXPERTS]),
    activation=st.sampled_from(ExpertActivation),
    biased=st.booleans(),
)
def test_mix_experts(ops, reference, dtype, tokens, hidden, inner, choices, activation, biased):
    x = random_tensor(tokens, hidden + 3, dtype=dtype)[:, :hidden]
    arguments = (
        x,
        random_experts(hidden, inner, dtype, activation, biased),
        *route(tokens, choices),
    )
    assert_close(mix(ops, *arguments), mix(reference, *arguments))


@pytest.mark.parametrize("activation", ExpertActivation)
def test_activations_beyond_their_limits(ops, reference, activation):
    values = torch.tensor([-100, -7.5, -1, 0, 1, 6.9, 7.5, 100, torch.nan])
    gated = activation is not ExpertActivation.RELU_SQUARED
    x = torch.cartesian_prod(values, values)
    experts = Experts(torch.eye(2)[None, : 1 + gated], torch.ones(1, 2, 1), None, None, activation)
    arguments = (x, experts, torch.zeros(len(x), 1, dtype=torch.int64), torch.ones(len(x), 1))
    torch.testing.assert_close(mix(ops, *arguments), mix(reference, *arguments), equal_nan=True)


def test_equal_runs_of_panels_may_span_experts(ops):
    x, routing = random_tensor(1, 200, dtype=DTYPES[0]), route(1, 3)
    prepared, results = ops.prepare_experts(random_experts(200, 176, x.dtype, biased=True)), []
    for threads in (1, 7, 16, 48):
        torch.set_num_threads(threads)
        results.append(ops.mix_experts(x, prepared, *routing))
    assert_same_bits(results[1:], results[:1] * 3)


@pytest.mark.parametrize(("dtype", "inner"), [*((one, 40) for one in DTYPES), (DTYPES[0], 48)])
def test_a_token_is_the_same_in_any_batch_and_thread_count(ops, dtype, inner):
    x, (chosen, weights) = random_tensor(100, 90, dtype=dtype), route(100, 3)
    prepared = ops.prepare_experts(random_experts(90, inner, dtype))
    torch.set_num_threads(1)
    whole = ops.mix_experts(x, prepared, chosen, weights)
    for tokens, threads in [(1, 1), (4, 2), (17, 3), (100, 7)]:
        torch.set_num_threads(threads)
        last = slice(-tokens, None)
        assert_same_bits(
            ops.mix_experts(x[last], prepared, chosen[last], weights[last]), whole[last]
        )


def test_a_batch_of_several_rounds(library, ops):
    """Its intermediate rows take more than 128 MiB."""
    if library[0] is None:
        pytest.skip("too slow under a sanitizer or an emulator")
    x, experts = (
        random_tensor(33, 4096, dtype=torch.float32),
        random_experts(4096, 1, torch.float32),
    )
    chosen, weights = (part.repeat(1, 128) for part in route(33, 2))
    whole = mix(ops, x, experts, chosen, weights)
    for tokens in (slice(0, 20), slice(20, 33)):
        assert_same_bits(
            mix(ops, x[tokens], experts, chosen[tokens], weights[tokens]), whole[tokens]
        )

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.core.errors import PluginError
from backend_plugin.core.plan import GroupLayout, Phase
from backend_plugin.runner.batch import Span, plan_spans
from backend_plugin.runner.buckets import DEFAULT_GROWTH, Buckets, ladder
from backend_plugin.runner.padding import divide_step
from backend_plugin.settings import Options


def step_of(runs, block_size):
    """`runs` holds each request's cached and new tokens."""
    spans = [
        Span(range(1, count + 1), cached, Phase.CHUNK, [[7] * ((cached + count) // block_size + 1)])
        for cached, count in runs
    ]
    return plan_spans(spans, {0: GroupLayout(block_size)})


def test_the_default_ladder():
    assert ladder(32, DEFAULT_GROWTH) == (1, 2, 3, 4, 6, 8, 12, 16, 23, 32)
    assert ladder(100, 2, multiple=16) == (32, 64, 112)


@settings(max_examples=200)
@given(st.data())
def test_every_pass_has_a_shape_that_is_warmed_up(data):
    def number(least, most):
        return data.draw(st.integers(least, most))

    tokens, requests, width, length = number(1, 300), number(1, 9), number(1, 4), number(1, 400)
    growth = data.draw(st.sampled_from([1.1, DEFAULT_GROWTH, 3, 1000]))
    buckets = Buckets(
        tokens=tokens,
        requests=requests,
        width=width,
        max_length=length,
        block_size=16,
        growth=growth,
    )
    runs = []
    while tokens and len(runs) < requests:
        count = number(1, min(tokens, length, data.draw(st.sampled_from([width, tokens]))))
        runs.append((number(0, length - count), count))
        tokens -= count
    step = step_of(runs, 16)
    passes = divide_step(step, buckets)

    assert {one.shape for one in passes} <= set(buckets.shapes())
    assert [one.last for one in passes] == [False] * (len(passes) - 1) + [True]
    real = [one.positions[: one.query_starts[-1]] for one in passes]
    assert np.array_equal(np.concatenate(real), step.positions)
    for one in passes:
        assert len(one.token_ids) == len(one.groups[0].slots) == one.shape.tokens
        assert (one.groups[0].slots[one.query_starts[-1] :] < 16).all()


def test_decodes_with_too_much_context_for_one_pass_take_two():
    buckets = Buckets(tokens=64, requests=8, width=1, max_length=2**17, block_size=128)
    passes = divide_step(step_of([(100_000, 1)] * 3, 128), buckets)
    assert [(len(one.phases), one.shape.blocks) for one in passes] == [(2, 2048), (1, 1024)]


@pytest.mark.parametrize("growth", [1, -2, 1e9, float("nan"), "two", True])
def test_a_bad_growth_is_refused(growth):
    with pytest.raises(PluginError, match="bucket_growth must be from"):
        Options.parse({"bucket_growth": growth})


def test_a_quoted_growth_is_read_as_a_number():
    assert Options.parse({"bucket_growth": "2"}).bucket_growth == 2

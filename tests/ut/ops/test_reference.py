"""Holds the oracle's attention to torch's own."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.attention import Sequences
from tests.support.numerics import assert_close


@pytest.mark.parametrize("window", [0, 50])
@pytest.mark.parametrize("alibi", [False, True])
def test_attention_is_masked_scaled_dot_product(reference, window, alibi):
    sequences = Sequences([300], torch.float32)
    options = sequences.options(window=window, alibi=alibi)
    query, key, value = (x.transpose(0, 1) for x in sequences.split(sequences.tensors[0]))
    ahead = torch.arange(300) - torch.arange(300)[:, None]
    bias = options.alibi_slopes[:, None, None] * ahead if alibi else torch.zeros(300, 300)
    bias = bias.masked_fill((ahead > 0) | (ahead <= -(window or 300)), -math.inf)
    expected = scaled_dot_product_attention(query, key, value, bias, enable_gqa=True)
    assert_close(sequences.attend_last(reference, [290], options), expected.transpose(0, 1)[10:])


def test_a_sink_and_a_soft_cap_on_one_key(reference):
    sequences = Sequences([1], torch.float32, kv_heads=1, group=1)
    options = sequences.options(soft_cap=0.5, sinks=True)
    query, key, value = sequences.split(sequences.tensors[0])
    score = 0.5 * math.tanh((query * key).sum() * options.scale / 0.5)
    weight = math.exp(score) / (math.exp(score) + math.exp(options.sinks[0]))
    assert_close(sequences.attend_last(reference, [1], options), weight * value)

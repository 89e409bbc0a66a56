"""An op that is handed bad tensors raises, and writes nothing."""

import math

import pytest
import torch

from tests.support.refusals import assert_each_fault_is_refused, ints

TWO_REQUESTS = {
    "block_table": ints([1, 2], [3, 0]),
    "query_starts": ints(0, 1, 3),
    "seq_lens": ints(20, 2),
}
VALID = {
    "choose_keys": lambda: {
        "chosen": torch.zeros(3, 2, dtype=torch.int32),
        "query": torch.ones(3, 4, 8),
        "weights": torch.ones(3, 4),
        "cache": torch.ones(4, 1, 16, 8),
        **TWO_REQUESTS,
    },
    "sparse_latent_attention": lambda: {
        "out": torch.zeros(3, 4, 6),
        "query": torch.ones(3, 4, 8),
        "cache": torch.ones(4, 1, 16, 8),
        "chosen": ints([3, 19], [0, -1], [0, 1]),
        **TWO_REQUESTS,
        "scale": 1.0,
    },
    "paged_attention": lambda: {
        "out": torch.zeros(3, 4, 8),
        "query": torch.ones(3, 4, 8),
        "cache": torch.ones(4, 2, 16, 16),
        "block_table": ints([1, 2], [3, 0]),
        "query_starts": ints(0, 1, 3),
        "seq_lens": ints(20, 2),
        "scale": 1.0,
        "window": 0,
        "soft_cap": 0.0,
        "sinks": None,
        "alibi_slopes": None,
    },
    "write_kv_cache": lambda: {
        "cache": torch.zeros(4, 2, 16, 16),
        "key": torch.ones(2, 2, 8),
        "value": torch.ones(2, 2, 8),
        "slots": torch.tensor([0, 63]),
    },
    "rms_norm": lambda: {
        "out": torch.zeros(2, 8),
        "x": torch.ones(2, 8),
        "weight": torch.ones(8),
        "residual": None,
        "epsilon": 1e-5,
        "weight_offset": 0.0,
    },
    "rotary_embedding": lambda: {
        "positions": torch.tensor([0, 9]),
        "query": torch.ones(2, 16),
        "key": None,
        "cos_sin": torch.ones(10, 8),
        "head_size": 8,
        "neox_style": True,
    },
    "gated_activation": lambda: {"out": torch.zeros(2, 4), "x": torch.ones(2, 8), "activation": 0},
}

FAULTS = {
    "choose_keys": [
        ("chosen", torch.zeros(3, 2), "chosen must be int32"),
        ("chosen", torch.zeros(3, 0, dtype=torch.int32), "room for at least one key"),
        ("query", torch.ones(3, 0, 8), "from 1 to 4096 heads"),
        ("weights", torch.ones(3, 5), "weights must be"),
        ("cache", torch.ones(4, 1, 16, 10), "cache must be"),
        ("block_table", ints([1, 2], [4, 0]), "block id 4 is outside"),
    ],
    "sparse_latent_attention": [
        ("chosen", ints([3, 19], [0, -1], [0, 2]), "up to the token's own, 1, not 2"),
        ("chosen", ints([3, 3], [0, -1], [0, 1]), "ascending positions"),
        ("chosen", ints([-2, 3], [0, -1], [0, 1]), "not -2"),
        ("chosen", ints([3, 19], [-1, -1], [0, 1]), "at least one key"),
        ("chosen", ints([3, 19]), "chosen must be"),
        ("block_table", ints([1, 4], [3, 0]), "block id 4 is outside"),
    ],
    "paged_attention": [
        ("block_table", ints([1, 4], [3, 0]), "block id 4 is outside"),
        ("block_table", ints([1, 2], [-1, 0]), "block id -1 is outside"),
        ("block_table", ints([1, 2]), r"block_table must be int32 \[2, \*\]"),
        ("block_table", torch.ones(2, 2, dtype=torch.int64), "not int64"),
        ("seq_lens", ints(33, 2), "32 that its block table holds, not 33"),
        ("seq_lens", ints(20, 1), "2 query tokens"),
        ("seq_lens", ints(-5, 2), "not -5"),
        ("query_starts", ints(0, 1, 4), "from 0 to the 3 query tokens"),
        ("query_starts", ints(0, 4, 3), "must not decrease"),
        ("query_starts", ints(0, -(2**31), 3), "must not decrease"),
        ("query", torch.ones(3, 4, 8, dtype=torch.float64), "bfloat16, float16 or float32"),
        ("query", torch.ones(3, 4, 16)[..., ::2], "contiguous in its last"),
        ("query", torch.ones(3, 32), "query must be"),
        ("query", torch.ones(3, 4, 7), "must be even"),
        ("query", torch.ones(()), "at least one dimension"),
        ("out", torch.zeros(2, 4, 8), "out must be"),
        ("cache", torch.ones(4, 3, 16, 16), "multiple of the cache's 3 heads"),
        ("cache", torch.ones(4, 0, 16, 16), "from 1 to"),
        ("cache", torch.ones(4, 2, 24, 16), "multiple of 16"),
        ("cache", torch.ones(4, 2, 16, 16).bfloat16(), "cache must be float32"),
        ("cache", torch.ones(4, 16, 2, 16).transpose(1, 2), "last two dimensions"),
        ("sinks", torch.ones(3), "sinks must be"),
        ("alibi_slopes", torch.ones(4).half(), "alibi_slopes must be"),
        ("window", -1, "window must be"),
        ("soft_cap", -1.0, "soft_cap must be"),
        ("scale", math.nan, "scale must be"),
    ],
    "write_kv_cache": [
        ("slots", torch.tensor([0, 64]), "slot 64 is outside"),
        ("slots", torch.tensor([0, -2]), "slot -2 is outside"),
        ("slots", torch.tensor([0]), "slots must be"),
        ("value", torch.ones(2, 2, 10), "cache must be"),
        ("value", torch.ones(1, 2, 8), "value must be"),
        ("cache", torch.zeros(4, 1, 16, 16), "key has 2 heads"),
    ],
    "rms_norm": [
        ("weight", torch.ones(7), "weight must be"),
        ("residual", torch.ones(1, 8), "residual must match"),
        ("out", torch.zeros(2, 8).half(), "out must match"),
        ("x", torch.ones(8, 2).T, "contiguous"),
    ],
    "rotary_embedding": [
        ("positions", torch.tensor([0, 10]), "position 10 is outside"),
        ("positions", torch.tensor([0, -1]), "position -1 is outside"),
        ("positions", torch.tensor([0]), "query must be"),
        ("key", torch.ones(2, 12), "whole heads"),
        ("cos_sin", torch.ones(10, 10), "up to the head size"),
        ("head_size", 0, "up to the head size"),
    ],
    "gated_activation": [
        ("x", torch.ones(2, 9), "even last dimension"),
        ("out", torch.zeros(2, 8), "out must match"),
        ("activation", 3, "unknown activation"),
    ],
}


@pytest.mark.parametrize("op", VALID)
def test_each_fault_is_refused_by_name(native, op):
    assert_each_fault_is_refused(getattr(native, op).default, VALID[op], FAULTS[op])


def test_an_empty_batch_and_an_idle_request_are_allowed(native):
    arguments = VALID["paged_attention"]()
    arguments.update(query_starts=ints(0, 0, 3), seq_lens=ints(0, 3))
    native.paged_attention.default(*arguments.values())
    assert arguments["out"].allclose(torch.ones(()))

    empty = torch.zeros(0, 4, 8)
    arguments.update(out=empty, query=empty, query_starts=ints(0), seq_lens=ints())
    arguments.update(block_table=torch.zeros(0, 0, dtype=torch.int32))
    native.paged_attention.default(*arguments.values())

"""The linear, expert, latent and recurrent ops refuse bad tensors, and write nothing."""

import pytest
import torch

from tests.support.refusals import assert_each_fault_is_refused, ints


def requests():
    return {"query_starts": ints(0, 1, 3), "read_slots": ints(0, -1), "write_slots": ints(0, -1, 1)}


def gates():
    return {"rate": -torch.ones(4), "dt_bias": torch.ones(4)}


VALID = {
    "pack_weight": lambda: {"packed": torch.zeros(2, 2, 6, 16), "weight": torch.ones(2, 20, 5)},
    "weight_rows": lambda: {
        "out": torch.zeros(2, 6),
        "packed": torch.ones(1, 2, 6, 16),
        "indices": torch.tensor([0, 19]),
        "outputs": 20,
    },
    "linear": lambda: {
        "out": torch.zeros(3, 20),
        "x": torch.ones(3, 6),
        "packed": torch.ones(1, 2, 6, 16),
        "bias": None,
        "inputs": 6,
    },
    "head_linear": lambda: {
        "out": torch.zeros(3, 2, 20),
        "x": torch.ones(3, 2, 6),
        "packed": torch.ones(2, 2, 6, 16),
        "inputs": 6,
    },
    "mix_experts": lambda: {
        "out": torch.zeros(2, 6),
        "x": torch.ones(2, 6),
        "up": torch.ones(3, 2, 6, 16),
        "down": torch.ones(3, 1, 10, 16),
        "up_bias": None,
        "down_bias": None,
        "chosen": torch.tensor([[0, 1], [1, 2]]),
        "weights": torch.ones(2, 2),
        "hidden": 6,
        "inner": 10,
        "activation": 0,
    },
    "write_latent_cache": lambda: {
        "cache": torch.zeros(4, 1, 16, 8),
        "latent": torch.ones(2, 8),
        "slots": torch.tensor([0, 63]),
    },
    "latent_attention": lambda: {
        "out": torch.zeros(3, 4, 6),
        "query": torch.ones(3, 4, 8),
        "cache": torch.ones(4, 1, 16, 8),
        "block_table": ints([1, 2], [3, 0]),
        "query_starts": ints(0, 1, 3),
        "seq_lens": ints(20, 2),
        "scale": 1.0,
    },
    "causal_conv1d": lambda: {
        "out": torch.zeros(3, 8),
        "x": torch.ones(3, 8),
        "weight": torch.ones(4, 8),
        "bias": None,
        "state": torch.zeros(2, 3, 8),
        **requests(),
    },
    "gated_delta_rule": lambda: {
        "out": torch.zeros(3, 4, 6),
        "query": torch.ones(3, 2, 8),
        "key": torch.ones(3, 2, 8),
        "value": torch.ones(3, 4, 6),
        "dt": torch.ones(3, 4),
        "beta": torch.ones(3, 4),
        **gates(),
        "state": torch.zeros(2, 4, 8, 6),
        **requests(),
    },
    "general_delta_rule": lambda: {
        "out": torch.zeros(3, 4, 6),
        "query": torch.ones(3, 2, 8),
        "key": torch.ones(3, 2, 8),
        "value": torch.ones(3, 4, 6),
        "dt": torch.ones(3, 4, 8),
        "beta": torch.ones(3, 4),
        "rate": -torch.ones(4, 8),
        "dt_bias": torch.ones(4, 8),
        "beta_scale": 2.0,
        "state": torch.zeros(2, 4, 8, 6),
        **requests(),
    },
    "mamba1_scan": lambda: {
        "out": torch.zeros(3, 4),
        "x": torch.ones(3, 4),
        "b": torch.ones(3, 8),
        "c": torch.ones(3, 8),
        "dt": torch.ones(3, 4),
        "rate": -torch.ones(8, 4),
        "dt_bias": torch.ones(4),
        "skip": torch.ones(4),
        "state": torch.zeros(2, 8, 4),
        **requests(),
    },
    "mamba2_scan": lambda: {
        "out": torch.zeros(3, 4, 6),
        "x": torch.ones(3, 4, 6),
        "b": torch.ones(3, 2, 8),
        "c": torch.ones(3, 2, 8),
        "dt": torch.ones(3, 4),
        **gates(),
        "skip": torch.ones(4),
        "state": torch.zeros(2, 4, 8, 6),
        **requests(),
    },
}

REQUEST_FAULTS = [
    ("read_slots", ints(0, 2), "read_slots has slot 2, outside"),
    ("read_slots", ints(0, -2), "read_slots has slot -2, outside"),
    ("read_slots", ints(0, 0), "reads slot 0, which another writes"),
    ("read_slots", torch.tensor([0, 1]), "read_slots must be int32"),
    ("write_slots", ints(0, -1, 2), "write_slots has slot 2, outside"),
    ("write_slots", ints(0, 0, 1), "two requests write slot 0"),
    ("write_slots", ints(0, 1), r"write_slots must be int32 \[3\]"),
    ("query_starts", ints(0, 1, 4), "from 0 to the 3 query tokens"),
    ("query_starts", ints(0, 4, 3), "must not decrease"),
    ("query_starts", ints(0, 3), "query_starts must be"),
]
SCAN_FAULTS = [
    *REQUEST_FAULTS,
    ("out", torch.zeros(3, 4, 8), "out must match"),
    ("dt", torch.ones(3, 2), "dt must be"),
    ("rate", torch.ones(4).half(), "rate must be float32"),
    ("dt_bias", torch.ones(3), "dt_bias must be"),
    ("state", torch.zeros(2, 4, 8, 6).bfloat16(), "state must be float32"),
    ("state", torch.zeros(2, 4, 6, 8), "state must be"),
    ("state", torch.zeros(2, 8, 4, 6).transpose(1, 2), "contiguous within a slot"),
]

FAULTS = {
    "pack_weight": [
        ("packed", torch.zeros(2, 2, 5, 16), r"packed must be float32 \[2, 2, 6, 16\]"),
        ("packed", torch.zeros(2, 6, 2, 16).transpose(1, 2), "last three dimensions"),
        ("weight", torch.ones(2, 20, 5).double(), "bfloat16, float16 or float32"),
        ("weight", torch.ones(2, 20, 0), "from 1 to"),
        ("weight", torch.ones(20, 5), "weight must be"),
    ],
    "weight_rows": [
        ("indices", torch.tensor([0, 20]), "index 20 is outside"),
        ("indices", torch.tensor([0, -1]), "index -1 is outside"),
        ("indices", torch.tensor([0]), "indices must be"),
        ("outputs", 33, "packed must be"),
        ("outputs", -20, "from 0 to"),
        ("out", torch.zeros(2, 8), "packed must be"),
    ],
    "linear": [
        ("x", torch.ones(3, 5), "6 in its last dimension"),
        ("x", torch.ones(6, 3).T, "contiguous in its last"),
        ("out", torch.zeros(2, 20), "out must match"),
        ("out", torch.zeros(3, 33), "packed must be"),
        ("out", torch.zeros(()), "at least one dimension"),
        ("packed", torch.ones(1, 2, 6, 16).bfloat16(), "packed must be float32"),
        ("bias", torch.ones(19), "bias must be"),
    ],
    "head_linear": [
        ("x", torch.ones(3, 2, 5), "x must be"),
        ("out", torch.zeros(3, 1, 20), "out must be"),
        ("packed", torch.ones(1, 2, 6, 16), "packed must be"),
    ],
    "mix_experts": [
        ("chosen", torch.tensor([[0, 1], [1, 3]]), "expert 3 is outside"),
        ("chosen", torch.tensor([[0, 1], [1, -1]]), "expert -1 is outside"),
        ("chosen", ints([0, 1], [1, 2]), "chosen must be int64"),
        ("chosen", torch.zeros(2, 0, dtype=torch.int64), "each token an expert"),
        ("weights", torch.ones(2, 1), "weights must be"),
        ("x", torch.ones(2, 5), "x must be"),
        ("out", torch.zeros(1, 6), "out must match"),
        ("up", torch.ones(2, 2, 6, 16), "up must be"),
        ("inner", 12, "down must be"),
        ("up_bias", torch.ones(3, 10), "up_bias must be"),
        ("down_bias", torch.ones(2, 6), "down_bias must be"),
        ("activation", 5, "up must be"),
        ("activation", 6, "unknown activation"),
    ],
    "write_latent_cache": [
        ("slots", torch.tensor([0, 64]), "slot 64 is outside"),
        ("latent", torch.ones(2, 6), "cache must be"),
        ("cache", torch.zeros(4, 2, 16, 8), "cache must be"),
    ],
    "latent_attention": [
        ("out", torch.zeros(3, 4, 10), "at most the latent's 8"),
        ("cache", torch.ones(4, 1, 16, 14), "cache must be"),
        ("block_table", ints([1, 4], [3, 0]), "block id 4 is outside"),
    ],
    "causal_conv1d": [
        *REQUEST_FAULTS,
        ("out", torch.zeros(3, 7), "out must match"),
        ("weight", torch.ones(8, 4), "weight must be"),
        ("weight", torch.ones(17, 8), "width must be from 1 to 16"),
        ("bias", torch.ones(7), "bias must be"),
        ("state", torch.zeros(2, 4, 8), "state must be"),
    ],
    "gated_delta_rule": [
        *SCAN_FAULTS,
        ("query", torch.ones(3, 4, 8), "query must match"),
        ("key", torch.ones(2, 2, 8), "key must be"),
        ("beta", torch.ones(3, 2), "beta must match"),
    ],
    "general_delta_rule": [
        *SCAN_FAULTS,
        ("dt", torch.ones(3, 4, 2), "1 or 8 numbers for each head, not 2"),
        ("rate", torch.ones(4, 1), "rate must be"),
        ("beta", torch.ones(3, 2), "beta must be"),
    ],
    "mamba1_scan": [
        *REQUEST_FAULTS,
        ("out", torch.zeros(3, 5), "out must match"),
        ("dt", torch.ones(3, 1), "dt must match"),
        ("b", torch.ones(3, 0), "state size must be from 1"),
        ("c", torch.ones(3, 7), "c must match"),
        ("rate", torch.ones(4, 8), "rate must be"),
        ("dt_bias", torch.ones(8), "dt_bias must be"),
        ("skip", torch.ones(8), "skip must be"),
        ("state", torch.zeros(2, 4, 8), "state must be"),
    ],
    "mamba2_scan": [
        *SCAN_FAULTS,
        ("c", torch.ones(3, 2, 6), "c must match"),
        ("skip", torch.ones(2), "skip must be"),
    ],
}


@pytest.mark.parametrize("op", VALID)
def test_each_fault_is_refused_by_name(native, op):
    assert_each_fault_is_refused(getattr(native, op).default, VALID[op], FAULTS[op])


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3, 3, 8), "multiple of the 3"), ((3, 0, 8), "multiple of the 0"), ((3, 2, 0), "from 1 to")],
)
def test_keys_must_fit_the_heads(native, shape, message):
    arguments = {**VALID["mamba2_scan"](), "b": torch.ones(shape), "c": torch.ones(shape)}
    with pytest.raises(ValueError, match=message):
        native.mamba2_scan.default(*arguments.values())


def test_the_convolution_refuses_to_run_in_place(native):
    arguments = VALID["causal_conv1d"]()
    with pytest.raises(ValueError, match="out must not be x"):
        native.causal_conv1d.default(*{**arguments, "out": arguments["x"]}.values())

"""ModelSlim's 8-bit checkpoints, against transformers on the same weights as floats."""

import pytest
import torch

from tests.support.checkpoints import refusal
from tests.support.eight_bit_checkpoints import modelslim
from tests.support.engine import generate, greedy
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

NORM_BIAS = "model.layers.0.input_layernorm.bias"
SMOOTHED = {name: torch.zeros(64) for name in (NORM_BIAS, NORM_BIAS.replace("bias", "module.bias"))}


def source():
    """Every token chooses both experts, so that rounding cannot reroute it."""
    return tiny_model("qwen3-moe", num_experts=2, moe_intermediate_size=64, initializer_range=0.1)


@pytest.mark.parametrize(
    ("kind", "variant", "flags"),
    [
        ("W8A8", {"scales_as_bits": True, "tensors": SMOOTHED}, {}),
        ("W8A8_MIX", {}, {"quantization": "ascend"}),
    ],
)
def test_it_runs_with_or_without_the_flag(kind, variant, flags):
    checkpoint, floats = modelslim(source(), kind, **variant)
    with small_engine(str(checkpoint), **flags) as llm:
        outputs = generate(llm, PROMPTS[1:3], greedy(6))
    assert_matches_transformers(str(floats), outputs, tolerance=0.1)


@pytest.mark.parametrize(
    ("variant", "flags", "cause"),
    [
        ({"description": {"lm_head.weight": "W4A8_DYNAMIC"}}, {}, "W4A8_DYNAMIC tensors"),
        ({"description": {"kv_cache_type": "C8"}}, {}, "kv_cache_type set to"),
        ({"tensors": {NORM_BIAS: torch.ones(64)}}, {}, f"{NORM_BIAS} is not zero"),
        ({"tensors": {"model.norm.bias": torch.ones(64)}}, {}, "model.norm.bias is not zero"),
        ({}, {"quantization": "int8"}, "already quantized, by ModelSlim"),
    ],
)
def test_what_would_give_wrong_answers_is_refused_by_name(variant, flags, cause):
    checkpoint, _ = modelslim(source(), "W8A8", **variant)
    assert cause in refusal(str(checkpoint), **flags)


def test_the_flag_on_another_checkpoint_is_refused():
    assert "has no quant_model_description.json" in refusal(source(), quantization="ascend")

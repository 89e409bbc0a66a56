"""Quantized checkpoints on the vendor's ops, against transformers on the same weights as floats."""

from dataclasses import replace

import pytest
import torch

from backend_plugin.core.integers import IntegerWeight
from tests.data.write_gguf import FOLDER, PROMPT
from tests.e2e.test_gguf import truth
from tests.e2e.test_quantization import SCORED, error_against
from tests.npu.models import chip_model
from tests.npu.serving import tiny_engine
from tests.support.eight_bit_checkpoints import compressed_int8, modelslim
from tests.support.engine import generate, greedy
from tests.support.float_checkpoints import in_small_floats
from tests.support.numerics import assert_close, random_tensor
from tests.support.quantized import quantized
from tests.support.truth import assert_matches_transformers, random_prompts

PROMPTS = random_prompts(70, 5, 1)
ROUNDED_INPUTS = {"npu_dynamic_quant", "npu_quant_matmul", "npu_grouped_matmul"}
WEIGHTS_ONLY = {"npu_weight_quant_batchmatmul", "npu_grouped_matmul"}


def source():
    """Every token chooses all experts, so that rounding cannot reroute it."""
    return chip_model("qwen3-moe", num_experts=3, num_experts_per_tok=3, moe_intermediate_size=64)


def answers(model, **settings):
    with tiny_engine(str(model), **settings) as (llm, calls):
        return generate(llm, PROMPTS, greedy(6)), set(calls) & (ROUNDED_INPUTS | WEIGHTS_ONLY)


@pytest.mark.parametrize(
    ("write", "ops", "tolerance"),
    [
        (lambda model: modelslim(model, "W8A8"), ROUNDED_INPUTS, 0.1),
        (lambda model: modelslim(model, "W8A16"), WEIGHTS_ONLY, 0.02),
        (lambda model: compressed_int8(model, rounds_inputs=True), ROUNDED_INPUTS, 0.1),
        (lambda model: compressed_int8(model, rounds_inputs=False), WEIGHTS_ONLY, 0.02),
        (lambda model: quantized(model, "gptq-ordered"), WEIGHTS_ONLY, 0.02),
        (lambda model: quantized(model, "awq"), WEIGHTS_ONLY, 0.02),
    ],
    ids=["modelslim-w8a8", "modelslim-w8a16", "w8a8", "w8a16", "gptq", "awq"],
)
def test_a_checkpoint_runs_on_the_fused_ops(write, ops, tolerance, plugin_warnings):
    checkpoint, floats = write(source())
    outputs, calls = answers(checkpoint)
    assert calls == ops
    assert_matches_transformers(str(floats), outputs, tolerance)
    assert not any("On Ascend" in text for text in plugin_warnings)


def test_a_format_without_an_op_is_dequantized_and_says_so(plugin_warnings):
    checkpoint, floats = in_small_floats(source(), "fp8")
    outputs, _ = answers(checkpoint)
    assert_matches_transformers(str(floats), outputs, 0.02)
    assert sum("saves no memory" in text and "FLOAT8" in text for text in plugin_warnings) == 2


@pytest.mark.parametrize(("rounding", "tolerance"), [("int8", 0.1), ("int4", 1.0)])
def test_weights_are_rounded_as_they_load(rounding, tolerance, plugin_warnings):
    model = chip_model("qwen3", tie_word_embeddings=True)
    outputs, calls = answers(model, quantization=rounding)
    assert calls == {"npu_weight_quant_batchmatmul"}
    assert_matches_transformers(model, outputs, tolerance)
    assert not any("On Ascend" in text for text in plugin_warnings)


def test_a_gguf_file_runs():
    with tiny_engine(FOLDER / "qwen2.gguf", max_model_len=256) as (llm, _):
        (output,) = generate(llm, [PROMPT], SCORED)
    assert error_against(truth("qwen2"), output) < 0.02


@pytest.mark.parametrize(
    ("bits", "groups", "rounds_inputs"), [(8, 1, True), (8, 1, False), (8, 2, False), (4, 2, False)]
)
def test_rows_can_be_read_back_as_a_kv_connector_does(start, bits, groups, rounds_inputs):
    ops, values = (
        start()[0].ops,
        random_tensor(16, 64, dtype=torch.float32, scale=2).clamp(-8, 7).char().npu(),
    )
    scales = random_tensor(16, groups, dtype=torch.float32, seed=1).npu()
    zeros = values[:, :groups] if groups > 1 else None
    weight = IntegerWeight.evenly_spaced(torch.float16, bits, values, scales, zeros, 64 // groups)
    prepared = ops.prepare_integer_linear(replace(weight, rounds_inputs=rounds_inputs), None)
    rows = ops.weight_rows(prepared, torch.tensor([9, 0]).npu())
    assert_close(rows.half().cpu(), weight.dense().cpu()[[9, 0]])

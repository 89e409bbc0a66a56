"""Quantized checkpoints through `LLM`, against transformers on their twins in floats."""

import pytest
import torch
from torch._dynamo.utils import counters

from backend_plugin.devices.reference.ops import ReferenceOps
from tests.hpu.graphs import assert_caches_stay_in_place, recording_graphs, targets_in
from tests.hpu.shapes import DeviceOps
from tests.hpu.test_compiled import THREE_SHAPES, costly
from tests.support.checkpoints import edited, read_tensors
from tests.support.engine import generate_staggered, greedy, runner_of
from tests.support.float_checkpoints import gpt_oss_in_mxfp4, in_small_floats
from tests.support.quantized import quantized
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers, true_logprobs

SHORT_PROMPTS = [PROMPTS[0][:40], PROMPTS[1], PROMPTS[4]]
FOUR_BITS, EXPERTS = "convert_from_uint4", "mixture_of_experts"
FLOAT8 = {"cast_to_fp8_v2", "fp8_gemm_v2"}


def checkpoints(name, kind):
    """Their sizes are whole groups."""
    if kind == "mxfp4":
        return gpt_oss_in_mxfp4(tiny_model(name))
    sizes = {
        "qwen3-moe": {"moe_intermediate_size": 64},
        "deepseek-v3": {
            "moe_intermediate_size": 64,
            "q_lora_rank": 64,
            "kv_lora_rank": 64,
            "v_head_dim": 16,
        },
    }
    model = tiny_model(name, initializer_range=0.08, **sizes.get(name, {}))
    is_float = kind.startswith(("fp8", "modelopt"))
    return (in_small_floats if is_float else quantized)(model, kind)


def assert_follows(twin, outputs, ops):
    """With `fp8_gemm_v2` the activations are rounded too, and transformers does not do that."""
    if ops & FLOAT8:
        assert mean_logprob_error(twin, outputs) < 0.08
    else:
        assert_matches_transformers(twin, outputs)


def mean_logprob_error(twin, outputs):
    errors = []
    for out in outputs:
        prompt, completion = out.prompt_token_ids, out.outputs[0]
        truth = true_logprobs(twin, [*prompt, *completion.token_ids])[len(prompt) - 1 :]
        for row, scores in zip(truth, completion.logprobs, strict=False):
            errors += [abs(score.logprob - row[token]) for token, score in scores.items()]
    return torch.stack(errors).mean()


@pytest.mark.parametrize(
    ("name", "kind", "ops"),
    [
        ("qwen3-moe", "gptq-ordered", {FOUR_BITS, EXPERTS}),
        ("qwen3-moe", "fp8", {*FLOAT8, EXPERTS}),
        costly("qwen2", "awq", {FOUR_BITS}),
        costly("deepseek-v3", "packed-ordered", {FOUR_BITS, EXPERTS}),
        costly("deepseek-v3", "fp8-blocks", {EXPERTS}),
        costly("qwen2", "modelopt-channels", FLOAT8),
        costly("qwen3-moe", "modelopt-nvfp4", {EXPERTS}),
        costly("gpt-oss", "mxfp4", set()),
    ],
)
def test_a_checkpoint_meets_no_new_shape_after_warm_up(lazy, watch, name, kind, ops):
    model, twin = checkpoints(name, kind)
    with small_engine(model, **THREE_SHAPES) as llm:
        warmed = set(watch.seen)
        with watch:
            outputs = generate_staggered(llm, SHORT_PROMPTS, greedy(6))
    assert watch.seen - warmed == set()
    assert vendor_ops(op for op, _ in warmed) == ops
    assert_follows(twin, outputs, ops)


def vendor_ops(ops):
    return {op.overloadpacket.__name__ for op in ops if getattr(op, "namespace", "") == "hpu"}


@pytest.mark.parametrize(
    ("name", "kind", "ops"),
    [
        ("qwen3-moe", "awq", {FOUR_BITS, EXPERTS}),
        costly("qwen3-moe", "fp8", {*FLOAT8, EXPERTS}),
        costly("qwen3-moe", "gptq-ordered", {FOUR_BITS, EXPERTS}),
        costly("qwen3", "fp8-blocks", set()),
    ],
)
def test_a_checkpoint_compiles_whole(name, kind, ops):
    model, twin = checkpoints(name, kind)
    counters.clear()
    with recording_graphs() as graphs, small_engine(model, **THREE_SHAPES) as llm:
        assert_caches_stay_in_place(llm, graphs)
        with torch.compiler.set_stance("fail_on_recompile"):
            outputs = generate_staggered(llm, SHORT_PROMPTS, greedy(6))
    assert not counters["graph_break"]
    assert vendor_ops(targets_in(graphs)) == ops
    assert_follows(twin, outputs, ops)


@pytest.mark.parametrize("kind", ["fp8", costly("awq"), costly("fp8-blocks")])
def test_a_checkpoint_in_bfloat16(lazy, kind):
    model, twin = checkpoints("qwen3-moe", kind)
    with small_engine(model, dtype="bfloat16", **THREE_SHAPES) as llm:
        outputs = generate_staggered(llm, SHORT_PROMPTS, greedy(6))
    assert mean_logprob_error(twin, outputs) < (0.08 if kind == "fp8" else 0.03)


def test_the_card_does_no_arithmetic_on_a_checkpoints_codes(monkeypatch, lazy):
    from backend_plugin.host import model_runner

    watch, prepare = DeviceOps(), model_runner.prepare_model

    def watched(*arguments):
        with torch.inference_mode(), watch:
            prepare(*arguments)

    monkeypatch.setattr(model_runner, "prepare_model", watched)
    with small_engine(checkpoints("llama", "gptq")[0], **THREE_SHAPES):
        on_codes = {op.overloadpacket.__name__ for op, inputs in watch.seen if "int" in str(inputs)}
    assert "to" in on_codes
    assert on_codes <= {"to", "detach", "new_empty"}


@pytest.mark.exhaustive
def test_rounding_on_load_works_but_saves_nothing(lazy, plugin_warnings):
    model, reference = tiny_model("qwen3-moe"), ReferenceOps(torch.device("cpu"))
    rounded = {
        name: reference.quantize(weight, 8).dense()
        for name, weight in read_tensors(model).items()
        if name.endswith(("proj.weight", "lm_head.weight"))
    }
    with small_engine(model, quantization="int8", **THREE_SHAPES) as llm:
        assert runner_of(llm).device.capabilities.expands_rounded_weights  # doctor relies on it
        outputs = generate_staggered(llm, SHORT_PROMPTS, greedy(6))
    assert sum("8-bit integer weights" in text for text in plugin_warnings) == 1
    assert_matches_transformers(edited(model, rounded), outputs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["gptq", "fp8"])
def test_dummy_weights(lazy, calls, kind):
    with small_engine(
        checkpoints("qwen3-moe", kind)[0], load_format="dummy", **THREE_SHAPES
    ) as llm:
        calls.clear()
        (output,) = generate_staggered(llm, SHORT_PROMPTS[:1], greedy(3))
    assert len(output.outputs[0].token_ids) == 3
    assert calls[EXPERTS] > 0

"""Checkpoints with quantized experts, and checkpoints in activation order, in real engines."""

from functools import cache

import pytest
import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from backend_plugin.core.errors import PluginError
from tests.e2e.test_quantization import error_against, score
from tests.support.checkpoints import (
    doubled,
    edited,
    halved,
    read_tensors,
    refusal,
    reloading,
    tiny_model_for_one_test,
)
from tests.support.engine import assert_same, generate, greedy, runner_of
from tests.support.estimate import estimate_model
from tests.support.quantized import GPTQ, quantized
from tests.support.ranks import ranks
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import true_logprobs

PROMPT = PROMPTS[3]
# Every layer's inputs are whole groups. Larger weights would blow the activations' rounding up.
SIZES = {"moe_intermediate_size": 64, "initializer_range": 0.08}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 16}
EXPERTS = "model.layers.1.mlp.experts"


@cache
def floats(name):
    if name == "mixtral":
        return tiny_model_for_one_test(name, num_local_experts=4, initializer_range=0.08)
    if name == "olmoe":
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.08}
        return tiny_model_for_one_test(name, **sizes)
    return tiny_model(name, **SIZES, **(LATENT if name == "deepseek-v3" else {}))


@cache
def twins(name, kind):
    return quantized(floats(name), kind)


def assert_equals_its_twin(checkpoint, twin, **settings):
    """The reference device multiplies with exactly the weights that were loaded."""
    truth = true_logprobs(twin, PROMPT)
    assert error_against(truth, score("reference", checkpoint, PROMPT, **settings)) < 1e-4


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen3-moe", "bytes"),
        ("qwen3-moe", "auto-round"),
        ("mixtral", "awq"),
        ("qwen3-next", "packed-ordered"),
        ("deepseek-v3", "gptq-ordered"),
    ],
)
def test_each_value_is_loaded_exactly(name, kind):
    assert_equals_its_twin(*twins(name, kind))


@pytest.mark.version_sensitive
@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("qwen3-moe", "gptq-ordered", {}),
        ("deepseek-v3", "packed", {}),
        ("olmoe", "awq", {"model_impl": "transformers"}),
    ],
)
def test_the_cpu_runs_them_without_a_copy_in_floats(name, kind, settings):
    checkpoint, twin = twins(name, kind)
    truth = true_logprobs(twin, PROMPT)
    with small_engine(checkpoint, **settings) as llm:
        (output,) = generate(llm, [PROMPT], greedy(1, prompt_logprobs=20))
        *_, layer = (x for x in runner_of(llm).model.modules() if isinstance(x, RoutedExperts))
        up = layer.quant_method._experts.up
        assert up.panels.nbytes < 0.75 * len(up.panels) * up.outputs * up.inputs
        assert not any(x.numel() for key, x in layer.named_parameters() if key.startswith("w"))
    assert error_against(truth, output) < 0.03


def test_two_ranks_divide_the_experts():
    outputs = []
    for layout in ({}, ranks(tensor=2)):
        with small_engine(twins("qwen3-moe", "gptq")[0], **layout) as llm:
            outputs.append(generate(llm, [PROMPT], greedy(4)))
    assert_same(*outputs, tolerance=0.01)


@pytest.mark.parametrize(
    ("kind", "layers", "count", "message"),
    [
        ("awq", r"experts\.", 4, "a split of model.layers.0.mlp.experts into 16 inputs"),
        ("gptq-ordered", r"experts\.", 2, "mlp.experts, which is in activation order"),
        ("gptq-ordered", "o_proj", 2, "o_proj, which is in activation order"),
    ],
)
def test_doctor_refuses_ranks_that_would_split_a_group(kind, layers, count, message):
    model = str(quantized(floats("qwen3-moe"), kind, layers)[0])
    flags = ["--skip-tokenizer-init", f"--tensor-parallel-size={count}"]
    with pytest.raises(PluginError, match=message):
        estimate_model(model, "float32", 256, flags)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("gptq", {"dynamic": {r"-:.*\.0\.mlp\.": {}, r"+:.*down_proj": {"bits": 8}}}),
        ("packed", {"ignore": ["lm_head", "re:.*self_attn"]}),
    ],
)
def test_rules_may_differ_between_layers_and_for_the_down_projection(kind, fields):
    wide = "down_proj" if kind == "gptq" else "^$"
    assert_equals_its_twin(*quantized(floats("qwen3-moe"), kind, EXPERTS, wide, **fields))


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("gptq", {"dynamic": {r".*experts\.2\.": {"bits": 8}}}, "2.gate_proj in different ways"),
        ("gptq", {"dynamic": {r"-:.*experts\.2\.": {}}}, "2.gate_proj, which is in floats"),
        ("gptq", {"dynamic": {"-:.*experts$": {}}}, "0.down_proj is quantized, but"),
        ("awq", {"modules_to_not_convert": ["experts.3"]}, "3.gate_proj, which is in floats"),
        ("packed", {"ignore": ["lm_head", f"{EXPERTS}.4.up_proj"]}, "4.up_proj, which is in"),
        ("auto-round", {"extra_config": {"5.up_proj": {"group_size": 64}}}, "5.up_proj in diff"),
    ],
)
def test_the_experts_of_a_layer_must_share_a_format(kind, fields, message):
    assert message in refusal(edited(twins("qwen3-moe", kind)[0], quantization=fields))


def test_experts_that_share_one_quantized_tensor_are_refused():
    tensors = {f"{EXPERTS}.gate_up_proj.qweight": torch.zeros(6, 8, 128, dtype=torch.int32)}
    model = edited(twins("qwen3-moe", "gptq")[0], tensors)
    assert f"stored as {EXPERTS}.gate_up_proj" in refusal(model)


def test_quantized_experts_with_biases_are_refused():
    model = edited(tiny_model("gpt-oss"), quantization=GPTQ)
    (model / "model.safetensors").unlink()
    assert "experts with biases" in refusal(model, load_format="dummy")


@pytest.mark.version_sensitive
def test_a_faulty_tensor_is_refused_by_name():
    model, up = twins("qwen3-moe", "gptq")[0], f"{EXPERTS}.3.up_proj"
    sound = read_tensors(model)
    weight, scales, groups = (f"{up}.{kind}" for kind in ("qweight", "scales", "g_idx"))
    with reloading(model) as load:
        for name, tensor, message in [
            (weight, None, f"there is no {weight}"),
            (scales, None, f"there is no {scales}"),
            (weight, halved(sound[weight], 1), "shape [8, 32], but the model expects [8, 64]"),
            (scales, doubled(sound[scales], 0), "shape [4, 64], but the model expects [2, 64]"),
            (weight, sound[weight].long(), "holds torch.int64"),
            (scales, sound[scales] / 0, "infinite or not a number"),
            (groups, sound[groups].flip(0), "does not put each 32 consecutive inputs"),
            (f"{up}.lora", sound[scales], "has no place for"),
        ]:
            error = load({name: tensor})
            assert name in error
            assert message in error


def test_what_compressed_tensors_records_about_an_expert_is_checked():
    name = f"{EXPERTS}.0.down_proj.weight_shape"
    error = refusal(edited(twins("qwen3-moe", "packed")[0], {name: torch.tensor([64, 60])}))
    assert name in error
    assert "gives the shape [64, 60]" in error
    name = f"{EXPERTS}.0.down_proj.weight"
    error = refusal(edited(twins("qwen3-moe", "bytes")[0], {name: torch.full((64, 64), 9).char()}))
    assert name in error
    assert "more than 4 bits" in error


def test_an_order_that_cannot_be_followed_is_refused_by_name():
    model = twins("qwen3-moe", "gptq-ordered")[0]
    sound = read_tensors(model)
    with reloading(model) as load:
        for stem in (f"{EXPERTS}.3.up_proj", "model.layers.0.self_attn.v_proj"):
            name = f"{stem}.g_idx"
            assert f"It lacks the g_idx of {stem}" in load({name: None})
            assert f"{name} does not put 32 inputs in each group" in load({name: sound[name] * 0})
            assert f"{name} differ, but those layers are fused" in load({name: 1 - sound[name]})

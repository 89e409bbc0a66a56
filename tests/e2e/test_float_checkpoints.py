"""FP8, NVFP4 and MXFP4 checkpoints, and quantized output heads, in real engines."""

from functools import cache

import pytest
import torch

from backend_plugin.core.errors import PluginError
from tests.e2e.test_quantization import error_against, score
from tests.e2e.test_quantized_experts import EXPERTS, PROMPT, assert_equals_its_twin, floats
from tests.support.checkpoints import doubled, edited, halved, read_tensors, refusal, reloading
from tests.support.engine import assert_same, generate, greedy, runner_of
from tests.support.estimate import estimate_model
from tests.support.float_checkpoints import E4M3, gpt_oss_in_mxfp4, in_small_floats
from tests.support.quantized import PROJECTIONS, quantized
from tests.support.ranks import ranks
from tests.support.scenarios import small_engine
from tests.support.tiny_models import model_folder, tiny_model
from tests.support.truth import true_logprobs

FLOAT8 = {"num_bits": 8, "type": "float"}
IN_BLOCKS = {**FLOAT8, "strategy": "block", "block_structure": [16, 32]}
# Weights that the compressed-tensors library packs. A name is that of one of its presets.
LIBRARY_SCHEMES = {
    "tensor": "FP8", "channel": "FP8_DYNAMIC", "block": {"weights": IN_BLOCKS},
    "nvfp4": "NVFP4", "mxfp4": "MXFP4A16",
}  # fmt: skip
ROUTERS = {
    "qwen3-moe": "model.layers.1.mlp.gate.weight",
    "gpt-oss": "model.layers.1.mlp.router.weight",
}


@cache
def twins(name, kind):
    if name == "gpt-oss":
        return gpt_oss_in_mxfp4(tiny_model(name, initializer_range=0.08))
    if kind not in LIBRARY_SCHEMES:
        return in_small_floats(floats(name), kind)
    from compressed_tensors.quantization import preset_name_to_scheme

    from benchmarks.compressed_checkpoint import write_compressed

    if isinstance(scheme := LIBRARY_SCHEMES[kind], str):
        scheme = preset_name_to_scheme(scheme, ["Linear"]).model_dump()
    packed, dense = (model_folder(f"{name}-{kind}-{form}") for form in ("packed", "dense"))
    write_compressed(floats(name), packed, scheme, dense_target=dense)
    return packed, dense


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("llama", kind) for kind in LIBRARY_SCHEMES),
        ("qwen3-moe", "fp8"),
        ("deepseek-v3", "fp8-blocks"),
        ("mixtral", "modelopt-fp8"),
        ("qwen3-moe", "modelopt-channels"),
        ("qwen3-moe", "modelopt-nvfp4"),
        ("gpt-oss", "mxfp4"),
    ],
)
def test_each_value_is_loaded_exactly(name, kind):
    assert_equals_its_twin(*twins(name, kind))


def test_the_fp8_flag_is_accepted_for_a_checkpoint_in_fp8():
    checkpoint, twin = twins("qwen3-moe", "fp8")
    output = score("cpu", checkpoint, PROMPT, quantization="fp8")
    assert error_against(true_logprobs(twin, PROMPT), output) < 1e-4


def test_a_block_may_be_larger_than_what_is_left_of_a_layer():
    assert_equals_its_twin(*in_small_floats(floats("llama"), "fp8-128", "o_proj|down_proj"))


def test_transformers_reads_our_gpt_oss_as_its_twin():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, twin = map(read_tensors, twins("gpt-oss", "mxfp4"))
    name = f"{EXPERTS}.gate_up_proj"
    read = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    assert torch.equal(read.float(), twin[name])


@pytest.mark.version_sensitive
@pytest.mark.parametrize(
    ("name", "kind", "tolerance"),
    # The kernels for 4 bits round the activations, and those for FP8 do not.
    [
        ("qwen3-moe", "fp8-blocks", 1e-4),
        ("qwen3-moe", "modelopt-nvfp4", 0.03),
        ("gpt-oss", "mxfp4", 0.03),
    ],
)
def test_the_cpu_runs_them_without_a_copy_in_floats(name, kind, tolerance):
    # Each token uses every expert, so that rounded activations cannot change which are chosen.
    count = len(read_tensors(twins(name, kind)[1])[ROUTERS[name]])
    checkpoint, twin = (edited(model, num_experts_per_tok=count) for model in twins(name, kind))
    with small_engine(checkpoint) as llm:
        (output,) = generate(llm, [PROMPT], greedy(1, prompt_logprobs=20))
        runner = runner_of(llm)
        assert runner.config.cache_config.cache_dtype == "auto"
        left = [key for key, x in runner.model.named_parameters() if x.numel() and ".w" in key]
    assert [key for key in left if "experts" in key and "bias" not in key] == []
    assert error_against(true_logprobs(twin, PROMPT), output) < tolerance


@pytest.mark.parametrize(("name", "kind"), [("qwen3-moe", "fp8-blocks"), ("gpt-oss", "mxfp4")])
def test_two_ranks_divide_them(name, kind):
    outputs = []
    for layout in ({}, ranks(tensor=2)):
        with small_engine(twins(name, kind)[0], **layout) as llm:
            outputs.append(generate(llm, [PROMPT], greedy(4)))
    assert_same(*outputs, tolerance=0.01)


def test_doctor_refuses_ranks_that_would_split_a_block():
    model = str(
        in_small_floats(tiny_model("llama", intermediate_size=48), "fp8-blocks", "_up|gate|up_")[0]
    )
    with pytest.raises(PluginError, match=r"gate_up_proj into 24 \+ 24 outputs"):
        estimate_model(model, "float32", 256, ["--skip-tokenizer-init", "-tp=2"])


def test_layers_whose_blocks_would_straddle_a_fused_layer_are_refused():
    model = in_small_floats(floats("llama"), "fp8-128")[0]
    assert "blocks of 128 outputs in model.layers.0.self_attn.qkv_proj" in refusal(model)


@pytest.mark.parametrize("stem", ["model.layers.0.self_attn.o_proj", f"{EXPERTS}.3.up_proj"])
def test_a_faulty_tensor_is_refused_by_name(stem):
    model = twins("qwen3-moe", "modelopt-nvfp4")[0]
    sound = read_tensors(model)
    codes, scales, whole = (f"{stem}.weight{kind}" for kind in ("", "_scale", "_scale_2"))
    for name, tensor, message in [
        (scales, torch.full(sound[scales].shape, torch.nan).to(E4M3), "not a number"),
        (whole, sound[whole] / 0, "infinite or not a number"),
    ]:
        error = refusal(edited(model, {name: tensor}))
        assert name in error
        assert message in error
    with reloading(model) as load:
        for name, tensor, message in [
            (whole, None, f"there is no {whole}"),
            (codes, doubled(sound[codes], 1), "shape [64, 64], but the model expects [64, 32]"),
            (scales, halved(sound[scales], 1), "shape [64, 2], but the model expects [64, 4]"),
            (scales, sound[scales].float(), "holds torch.float32"),
        ]:
            error = load({name: tensor})
            assert name in error
            assert message in error


def test_a_faulty_tensor_of_gpt_oss_is_refused_by_name():
    model, stem = twins("gpt-oss", "mxfp4")[0], f"{EXPERTS}.down_proj"
    sound = read_tensors(model)
    with reloading(model) as load:
        for name, tensor in [
            (f"{stem}_scales", torch.full_like(sound[f"{stem}_scales"], 255)),
            (f"{stem}_scales", halved(sound[f"{stem}_scales"], 1)),
            (f"{stem}_blocks", halved(sound[f"{stem}_blocks"], 0)),
            (f"{stem}_blocks", None),
        ]:
            assert name in load({name: tensor})


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("fp8", {"fmt": "e5m2"}, "fmt"),
        ("fp8-blocks", {"weight_block_size": [16, 8]}, "blocks of [16, 8]"),
        ("modelopt-nvfp4", {"group_size": 32}, "a group_size other than 16"),
        ("modelopt-nvfp4", {"pre_quant_scale": True}, "pre_quant_scale"),
    ],
)
def test_other_variants_are_refused(kind, fields, message):
    assert message in refusal(edited(twins("qwen3-moe", kind)[0], quantization=fields))


@pytest.mark.parametrize("kind", ["fp8", "modelopt-nvfp4"])
def test_dummy_weights_run(kind):
    output = score("cpu", twins("qwen3-moe", kind)[0], PROMPT, load_format="dummy")
    assert len(output.outputs[0].token_ids) == 1


@pytest.mark.version_sensitive
@pytest.mark.parametrize("kind", ["gptq", "awq", "modelopt-nvfp4"])
def test_the_output_head_may_be_quantized(kind):
    source = tiny_model("llama", initializer_range=0.08, tie_word_embeddings=False, vocab_size=1000)
    layers = f"{PROJECTIONS}|lm_head"
    if kind in ("gptq", "awq"):
        assert_equals_its_twin(*quantized(source, kind, layers, lm_head=True))
    else:
        assert_equals_its_twin(*in_small_floats(source, kind, layers))

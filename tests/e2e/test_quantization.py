"""Integer weights and the 8-bit cache, in real engines.

The reference device multiplies with exactly the weights that a checkpoint stands for, so it shows a
format's every bit. The CPU device rounds the rows to 8 bits as well.
"""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from backend_plugin.core.device import Capabilities
from backend_plugin.core.errors import PluginError
from backend_plugin.host.quantization.formats import Gptq
from tests.data.write_quantized import FOLDER, PROMPT
from tests.support import drafters
from tests.support.checkpoints import (
    edited,
    read_tensors,
    refusal,
    reloading,
    tiny_model_for_one_test,
)
from tests.support.engine import assert_same, counter, engine, generate, greedy, on_device, run_once
from tests.support.hub import SMOLLM
from tests.support.ranks import ranks
from tests.support.scenarios import PROMPTS, small_engine, speculating_engine
from tests.support.tiny_models import model_folder, tiny_model
from tests.support.truth import true_logprobs
from tests.support.vision import tiny_qwen_vl

WRITTEN = [
    "gptq-4",
    "gptq-4-zeros",
    "gptq-8",
    "awq-4",
    "auto-round-moe",
    "auto-round-moe-zeros",
    "fp8-moe",
    "nvfp4-moe",
]
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}
SCHEMES = {
    "w8a8": {"weights": INT8, "input_activations": {"strategy": "token", "dynamic": True}},
    "w8a8-static": {"weights": {"strategy": "tensor"}, "input_activations": {"strategy": "tensor"}},
    "w8a16": {"weights": INT8},
    "w4a16": {"weights": INT4},
    "w4a16-zeros": {"weights": {**INT4, "symmetric": False}},
}
SCORED = greedy(1, prompt_logprobs=20)


@cache
def compressed(scheme, name="llama", **changes):
    """The checkpoint, and one of floats with the weights that the library says it stands for."""
    from benchmarks.compressed_checkpoint import write_compressed

    folders = [model_folder(f"{name}-{scheme}-{kind}") for kind in ("packed", "dense")]
    ignored = ("re:.*1.self_attn.o_proj",)
    write_compressed(tiny_model(name, **changes), folders[0], SCHEMES[scheme], ignored, folders[1])
    return folders


def error_against(truth, output):
    """The root mean square, over the likeliest tokens at each place of the prompt."""
    errors = [
        score.logprob - truth[place, token].item()
        for place, scores in enumerate(output.prompt_logprobs[1:])
        for token, score in scores.items()
    ]
    return torch.tensor(errors).square().mean().sqrt().item()


def score(device, model, prompt, **settings):
    settings = {"skip_tokenizer_init": True, "max_model_len": 256, **settings}
    return on_device(device, run_once, model, [prompt], SCORED, **settings)[1][0]


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize(
    ("device", "tolerance"),
    # The libraries' own logits come from float16 or bfloat16.
    [pytest.param("cpu", 0.06, marks=pytest.mark.version_sensitive), ("reference", 0.03)],
)
def test_a_checkpoint_gives_the_logits_of_the_library_that_wrote_it(device, tolerance, name):
    truth = load_file(FOLDER / name / "expected/logits.safetensors")["logits"].log_softmax(1)
    assert error_against(truth, score(device, FOLDER / name, PROMPT)) < tolerance


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("device", "tolerance"),
    [pytest.param("cpu", 0.08, marks=pytest.mark.version_sensitive), ("reference", 2e-3)],
)
def test_compressed_tensors_give_their_librarys_weights(device, tolerance, scheme):
    packed, dense = compressed(scheme)
    output = score(device, packed, PROMPTS[3])
    assert error_against(true_logprobs(dense, PROMPTS[3]), output) < tolerance


def test_latent_attention_from_a_quantized_checkpoint():
    packed, dense = compressed("w8a16", "deepseek-v3", first_k_dense_replace=2)
    output = score("reference", packed, PROMPTS[3])
    assert error_against(true_logprobs(dense, PROMPTS[3]), output) < 2e-3


@pytest.mark.parametrize("name", ["gptq-4", "awq-4", "w4a16-zeros"])
def test_two_ranks_divide_a_checkpoint(name):
    model = compressed(name)[0] if name in SCHEMES else FOLDER / name
    outputs = []
    for layout in ({}, ranks(tensor=2)):
        with small_engine(model, **layout) as llm:
            outputs.append(generate(llm, [PROMPT], greedy(4)))
    assert_same(*outputs, tolerance=0.03)


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        pytest.param({"quantization": "int8"}, 0.01, 0.15, marks=pytest.mark.version_sensitive),
        ({"quantization": "int4"}, 0.15, 1.0),
        pytest.param(
            {"kv_cache_dtype": "int8_per_token_head"},
            0.002,
            0.1,
            marks=pytest.mark.version_sensitive,
        ),
    ],
    ids=["int8", "int4", "cache"],
)
def test_a_real_model_stays_close_to_its_floats(settings, least, most):
    with engine(SMOLLM, **settings) as llm:
        (output,) = generate(
            llm, ["The capital of Italy is Rome. The capital of France is"], SCORED
        )
    assert output.outputs[0].text == " Paris"
    assert least < error_against(true_logprobs(SMOLLM, output.prompt_token_ids), output) < most


@pytest.mark.parametrize("name", ["qwen3-next", "granite-hybrid", "gemma3", "gpt-oss"])
def test_rounding_reaches_experts_hybrids_and_sliding_windows(name):
    settings = {"quantization": "int8", "kv_cache_dtype": "int8_per_token_head"}
    model = tiny_model(name, initializer_range=0.08)  # larger weights blow any rounding up
    output = score("cpu", model, PROMPTS[2], **settings)
    assert 5e-3 < error_against(true_logprobs(model, PROMPTS[2]), output) < 0.2


@pytest.mark.version_sensitive
def test_a_drafter_has_a_quantization_of_its_own():
    packed, dense = compressed("w4a16")
    for target, speculation in [
        (packed, {"model": str(dense), "quantization": "int8"}),
        (dense, {"model": str(packed)}),
    ]:
        with speculating_engine(target, {"method": "draft_model", **speculation}) as llm:
            generate(llm, PROMPTS[:2], greedy(24))
            drafted, accepted = (
                counter(llm, f"spec_decode_num_{kind}_tokens") for kind in ("draft", "accepted")
            )
        assert accepted > 0.6 * drafted > 0


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq-4", {"desc_act": True}, "AWQ checkpoint with desc_act"),
        ("gptq-4", {"bits": 3}, "3-bit weights"),
        ("gptq-4", {"group_size": 16}, "groups of 16"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "in the marlin format"),
        ("awq-4", {"version": "gemv"}, "version gemv"),
        ("w8a8", {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_variants_are_refused(name, changes, message):
    source = compressed(name)[0] if name in SCHEMES else FOLDER / name
    assert message in refusal(edited(source, quantization=changes))


def quantization_config(name):
    return json.loads((FOLDER / name / "config.json").read_text())["quantization_config"]


def labelled_as_awq(name):
    """Enough for a refusal that comes before any weight is read."""
    return edited(tiny_model(name), quantization=quantization_config("awq-4"))


def test_ranks_cannot_share_a_quantized_mamba2_group(capfd):
    model = labelled_as_awq("granite-hybrid")
    with pytest.raises(Exception, match="initialization failed"), small_engine(model, **ranks(2)):
        pass
    assert "with fewer groups than ranks" in "".join(capfd.readouterr())


def test_mtp_modules_have_no_quantization_of_their_own():
    qwen = drafters.tiny_qwen_mtp()
    with (
        pytest.raises(PluginError, match=r"with mtp.*Use --quantization"),
        speculating_engine(qwen.folder, {**qwen.speculation, "quantization": "int8"}),
    ):
        pass


def assert_gives_the_logits_of(name, model, **settings):
    truth = load_file(FOLDER / name / "expected/logits.safetensors")["logits"].log_softmax(1)
    assert error_against(truth, score("cpu", model, PROMPT, **settings)) < 0.06


def zeros_filled_with(name, byte, part=""):
    return {
        key: torch.full_like(x.view(torch.uint8), byte).view(torch.int32)
        for key, x in read_tensors(FOLDER / name).items()
        if key.endswith(f"{part}.qzeros")
    }


V2 = {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}


@pytest.mark.parametrize(
    ("name", "byte", "changes"),
    [("gptq-4", 0x88, {}), ("gptq-4", 0x77, V2), ("gptq-8", 0x80, {}), ("gptq-8", 0x00, V2)],
)
def test_a_symmetric_zero_point_is_the_middle_code_whatever_is_stored(name, byte, changes):
    assert_gives_the_logits_of(name, edited(FOLDER / name, zeros_filled_with(name, byte), changes))


@pytest.mark.version_sensitive
def test_a_rule_makes_one_part_of_a_fused_layer_symmetric():
    changes = {"sym": False, "dynamic": {r"+:.*\.k_proj": {"sym": True}}}
    model = edited(FOLDER / "gptq-4", zeros_filled_with("gptq-4", 0x88, "k_proj"), changes)
    assert_gives_the_logits_of("gptq-4", model)


def test_a_gptq_rule_may_ask_for_zero_points():
    changes = {"sym": True, "dynamic": {r"+:.*\.(q|k|v|o|gate|up|down)_proj": {"sym": False}}}
    assert_gives_the_logits_of("gptq-4-zeros", edited(FOLDER / "gptq-4-zeros", None, changes))


def test_a_rule_names_a_layer_as_the_checkpoint_does():
    """vLLM calls this layer language_model.model.layers.0.mlp.down_proj."""
    name = "model.language_model.layers.0.mlp.down_proj"
    weight = read_tensors(tiny_qwen_vl())[f"{name}.weight"]
    scales = weight.abs().amax(1, keepdim=True) / 127
    levels = (weight / scales).round()
    stored = {
        f"{name}.weight": None,
        f"{name}.qweight": (levels + 128).byte().view(torch.int32).T,
        f"{name}.qzeros": torch.zeros(1, len(weight) // 4, dtype=torch.int32),
        f"{name}.scales": scales.T,
    }
    rules = {r"+:model\.language_model\.layers\.0\..*": {"bits": 8}}
    fields = {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": True, "dynamic": rules}
    outputs = [
        score("reference", model, PROMPT, skip_tokenizer_init=False)
        for model in (
            edited(tiny_qwen_vl(), stored, fields),
            edited(tiny_qwen_vl(), {f"{name}.weight": levels * scales}),
        )
    ]
    assert_same(outputs[:1], outputs[1:], tolerance=1e-3)


def test_awq_without_zero_point_still_stores_its_zero_points():
    model = edited(FOLDER / "awq-4", quantization={"zero_point": False})
    assert_gives_the_logits_of("awq-4", model)


def test_rules_cannot_give_the_parts_of_a_fused_layer_different_widths():
    model = edited(FOLDER / "gptq-4", quantization={"dynamic": {".*k_proj": {"bits": 8}}})
    assert "k_proj, model.layers.0.self_attn.v_proj in different ways" in refusal(model)


@pytest.mark.version_sensitive
@pytest.mark.parametrize("is_alone", [True, False])
def test_settings_are_read_from_quantize_config_json(is_alone):
    """Only that file says that the zero points are those of the second version."""
    whole = quantization_config("gptq-4-zeros")
    brief = {name: whole[name] for name in ("quant_method", "bits", "group_size", "sym")}
    model = edited(FOLDER / "gptq-4-zeros", quantization_config=None if is_alone else brief)
    (model / "quantize_config.json").write_text(json.dumps(whole))
    assert_gives_the_logits_of("gptq-4-zeros", model, quantization="gptq")


@pytest.mark.version_sensitive
def test_inputs_in_another_order_are_refused_by_tensor():
    name = "model.layers.0.self_attn.k_proj.g_idx"
    plain = read_tensors(FOLDER / "gptq-4")[name]
    with reloading(FOLDER / "gptq-4") as load:
        assert load({name: None}) is None
        assert f"{name} does not put each 32 consecutive inputs" in load({name: plain.flip(0)})
        assert f"{name} has the shape [32], but the model expects [64]" in load({name: plain[:32]})


@pytest.mark.version_sensitive
def test_what_compressed_tensors_records_about_a_weight_is_checked():
    order, shape = (f"model.layers.0.mlp.up_proj.weight_{kind}" for kind in ("g_idx", "shape"))
    plain = torch.arange(64, dtype=torch.int32) // 32
    with reloading(compressed("w4a16")[0]) as load:
        assert load({order: plain}) is load({order: torch.full_like(plain, -1)}) is None
        assert order in load({order: plain.flip(0)})
        message = f"{shape} gives the shape [128, 60], but the model expects [128, 64]"
        assert message in load({shape: torch.tensor([128, 60])})


def test_bytes_that_are_said_to_hold_four_bits_must_do_so():
    groups = {"all": {"targets": ["Linear"], **SCHEMES["w8a8"], "weights": {**INT8, "num_bits": 4}}}
    model = edited(compressed("w8a8")[0], quantization={"config_groups": groups})
    assert "qkv_proj.weight holds values of more than 4 bits" in refusal(model)


@pytest.mark.version_sensitive
def test_rounding_reaches_experts_on_the_transformers_backend():
    sizes = {"num_experts": 4, "moe_topk": 2, "head_dim": 16, "initializer_range": 0.08}
    model = tiny_model_for_one_test("hunyuan_v1_moe", **sizes)
    truth = true_logprobs(model, PROMPTS[2])
    output = score("cpu", model, PROMPTS[2], quantization="int8", model_impl="transformers")
    assert 2e-3 < error_against(truth, output) < 0.2


def test_a_first_version_zero_point_of_0_leaves_its_neighbour_alone():
    zeros = torch.tensor([[0x76543210 - 0x11111111]], dtype=torch.int32)
    tensors = {"qweight": zeros.new_zeros(4, 8), "qzeros": zeros, "scales": torch.ones(1, 8)}
    unpacked = Gptq(4, 32, zeros_less_one=True).unpack(tensors, [8], 32)
    assert unpacked.zeros.flatten().tolist() == list(range(-8, 0))


@pytest.mark.version_sensitive
def test_an_fp8_cache_is_the_8_bit_cache():
    fp8, int8, exact = (
        score("cpu", tiny_model("llama"), PROMPTS[2], kv_cache_dtype=name).prompt_logprobs
        for name in ("fp8", "int8_per_token_head", "auto")
    )
    assert fp8 == int8 != exact


def test_a_latent_cache_is_not_rounded():
    with (
        pytest.raises(PluginError, match="int8_per_token_head or fp8 with latent attention"),
        small_engine(tiny_model("deepseek-v3"), kv_cache_dtype="int8_per_token_head"),
    ):
        pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "int8"}, "int8 quantization on the cpu device"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "--kv-cache-dtype int8_per_token_head"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
    ],
)
def test_a_device_without_integers_refuses_them(monkeypatch, settings, message):
    from backend_plugin.host.current import current_device

    monkeypatch.setattr(current_device(), "capabilities", Capabilities())
    with pytest.raises(PluginError, match=message), small_engine(tiny_model("llama"), **settings):
        pass

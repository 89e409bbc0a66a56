"""The checkpoint fills every parameter at its whole shape, or start-up names what is wrong."""

import pytest
import torch

from tests.data.write_quantized import FOLDER
from tests.support import drafters
from tests.support.checkpoints import (
    doubled,
    edited,
    halved,
    read_tensors,
    refusal,
    reloading,
    tiny_model_for_one_test,
)
from tests.support.engine import generate, greedy
from tests.support.ranks import ranks
from tests.support.scenarios import PROMPTS, small_engine, speculating_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

LAYER = "model.layers.0."

# A checkpoint, its engine's settings, and the endings of the tensors that are spoilt in turn.
SPOILT = {
    "llama": (
        lambda: tiny_model("llama"),
        {},
        ["lm_head.weight", "k_proj.weight", "up_proj.weight", "o_proj.weight", "model.norm.weight"],
    ),
    "transformers-backend": (
        lambda: tiny_model_for_one_test("olmo", attention_bias=True),
        {"model_impl": "transformers"},
        ["embed_tokens.weight", "v_proj.bias", "gate_proj.weight"],
    ),
    "experts": (
        lambda: tiny_model("qwen3-moe"),
        {},
        ["experts.3.up_proj.weight", "experts.5.down_proj.weight"],
    ),
    "experts-in-one-tensor": (lambda: tiny_model("gpt-oss"), {}, ["experts.down_proj", "sinks"]),
    "rearranged": (lambda: tiny_model("falcon-alibi"), {}, ["query_key_value.weight"]),
    "gptq": (lambda: FOLDER / "gptq-4", {}, ["down_proj.scales", "k_proj.qweight"]),
}


@pytest.mark.version_sensitive
@pytest.mark.parametrize("kind", SPOILT)
def test_a_tensor_that_is_missing_too_large_or_too_small_is_named(kind):
    build, settings, endings = SPOILT[kind]
    tensors = read_tensors(model := build())
    with reloading(model, **settings) as load:
        assert load({}) is None
        for ending in endings:
            name = next(name for name in tensors if name.endswith(ending))
            sound = tensors[name]
            assert name in load({name: None})
            for wrong in (doubled(sound, 0), halved(sound, -1)):
                shapes = f"{list(wrong.shape)}, but the model expects {list(sound.shape)}"
                assert f"{name} has the shape {shapes}" in load({name: wrong})


def test_all_that_is_missing_is_listed_at_once():
    lost = ["lm_head.weight", f"{LAYER}self_attn.k_proj.weight", f"{LAYER}input_layernorm.weight"]
    message = refusal(edited(tiny_model("llama"), dict.fromkeys(lost)))
    assert [name for name in lost if name not in message] == []


def test_a_tied_checkpoint_needs_its_embedding():
    model = edited(tiny_model("gemma2"), {"model.embed_tokens.weight": None})
    assert "embed_tokens.weight, of shape [512, 64]" in refusal(model)


def test_integers_are_not_taken_for_floats():
    name = f"{LAYER}mlp.down_proj.weight"
    message = refusal(edited(tiny_model("llama"), {name: torch.ones(64, 128, dtype=torch.int8)}))
    assert name in message
    assert "torch.int8" in message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 32}, "has the shape [64, 64], but the model expects [32, 64]"),
        (
            {"quantization": {"group_size": 64}},
            "gate_proj.qzeros has the shape [2, 16], but the model expects [1, 16]",
        ),
        (
            {"quantization": {"bits": 8}},
            "down_proj.qweight has the shape [16, 64], but the model expects [32, 64]",
        ),
    ],
    ids=["vocabulary", "group-size", "bits"],
)
def test_a_wrong_config_names_a_tensor_and_both_shapes(changes, message):
    assert message in refusal(edited(FOLDER / "gptq-4", **changes))


def test_ranks_together_notice_a_tensor_that_is_too_large(capfd):
    """Each rank takes only a part of any tensor, so none can tell alone."""
    large, lost = f"{LAYER}mlp.down_proj.weight", f"{LAYER}self_attn.v_proj.weight"
    model = edited(tiny_model("llama"), {large: torch.ones(64, 192), lost: None})
    with pytest.raises(Exception, match="initialization failed"), small_engine(model, **ranks(2)):
        pass
    log = "".join(capfd.readouterr())
    assert f"{large} has the shape [64, 192], but the model expects [64, 128]" in log
    assert f"there is no {lost}" in log


@pytest.mark.version_sensitive
@pytest.mark.parametrize("lost", ["fc.weight", "lm_head.weight", "d2t"])
def test_a_draft_head_is_accounted_for(lost):
    """With a reduced vocabulary, it cannot borrow the target's output layer."""
    eagle3 = drafters.tiny_eagle3()
    head = edited(eagle3.speculation["model"], {lost: None})
    speculation = {"method": "eagle3", "model": str(head)}
    assert lost in refusal(eagle3.folder, speculating_engine, speculation=speculation)


def test_mtp_modules_are_accounted_for():
    qwen, lost = drafters.tiny_qwen_mtp(), "mtp.layers.0.self_attn.k_proj.weight"
    model = edited(qwen.folder, {lost: None})
    assert lost in refusal(model, speculating_engine, speculation=qwen.speculation)


def test_vllms_own_switch_turns_the_refusal_into_a_warning(plugin_warnings):
    model, name = tiny_model("llama"), f"{LAYER}mlp.down_proj.weight"
    padded = edited(model, {name: doubled(read_tensors(model)[name], 1)})
    with small_engine(padded, model_loader_extra_config={"enable_weights_track": False}) as llm:
        assert_matches_transformers(model, generate(llm, PROMPTS[1:2], greedy(2)))
    assert any(name in message for message in plugin_warnings)

"""Each of vLLM's load formats loads, or is refused by its flag."""

import pytest
import torch
from safetensors.torch import save_file

from backend_plugin.host.startup import load_formats
from tests.support.checkpoints import edited, read_tensors, refusal
from tests.support.engine import generate, greedy
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers


def as_saved_state(tensors):
    """vLLM's own parameters, in which some of the checkpoint's layers are fused."""
    state = dict(tensors)
    for fused, parts in {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}.items():
        for name in [name for name in tensors if f".{parts[0]}_proj." in name]:
            start, end = name.split(f".{parts[0]}_proj.")
            pieces = [state.pop(f"{start}.{part}_proj.{end}") for part in parts]
            state[f"{start}.{fused}_proj.{end}"] = torch.cat(pieces)
    for layer in range(2):
        for scale in ("q", "k", "v", "prob"):
            state[f"model.layers.{layer}.self_attn.attn._{scale}_scale"] = torch.tensor(1.0)
    return state


WRITERS = {
    "pt": lambda tensors, folder: torch.save(tensors, folder / "model.pt"),
    "npcache": lambda tensors, folder: torch.save(tensors, folder / "pytorch_model.bin"),
    "mistral": lambda tensors, folder: save_file(tensors, folder / "consolidated.safetensors"),
    "sharded_state": lambda tensors, folder: save_file(
        as_saved_state(tensors), folder / "model-rank-0-part-0.safetensors"
    ),
}


def written_as(load_format, tensors):
    folder = edited(tiny_model("llama"))
    (folder / "model.safetensors").unlink()
    WRITERS[load_format](tensors, folder)
    return folder


@pytest.mark.version_sensitive
def test_every_format_of_this_release_is_decided():
    from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER

    decided = [*load_formats.WORKING_FORMATS, *load_formats.REFUSED_FORMATS]
    assert sorted(decided) == sorted(_LOAD_FORMAT_TO_MODEL_LOADER)


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_the_models_answer(name):
    model = tiny_model("llama")
    with small_engine(written_as(name, read_tensors(model)), load_format=name) as llm:
        assert_matches_transformers(model, generate(llm, PROMPTS[1:2], greedy(2)))


def test_a_saved_state_is_accounted_for_too():
    tensors = {**read_tensors(tiny_model("llama")), "model.norm.weight": torch.ones(32)}
    folder = written_as("sharded_state", tensors)
    assert "model.norm.weight" in refusal(folder, load_format="sharded_state")


def test_dummy_weights_need_no_file():
    folder = edited(tiny_model("llama"))
    (folder / "model.safetensors").unlink()
    with small_engine(folder, load_format="dummy") as llm:
        assert len(generate(llm, PROMPTS[1:2], greedy(2))[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize("name", load_formats.REFUSED_FORMATS)
def test_a_format_for_gpus_is_refused_by_its_flag(name):
    assert f"--load-format {name}" in refusal(tiny_model("llama"), load_format=name)


def test_a_format_whose_package_is_absent_names_it(monkeypatch):
    monkeypatch.setattr(load_formats, "find_spec", lambda package: None)
    message = refusal(tiny_model("llama"), load_format="runai_streamer")
    assert "--load-format runai_streamer without the package runai-model-streamer" in message


def test_a_saved_state_with_experts_is_refused():
    message = refusal(tiny_model("qwen3-moe"), load_format="sharded_state")
    assert "--load-format sharded_state for a quantized checkpoint or a model with" in message

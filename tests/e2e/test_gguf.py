"""GGUF files in real engines. llama.cpp's converter and quantizer wrote those in tests/data."""

import httpx
import numpy as np
import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from backend_plugin.core.errors import PluginError
from tests.data.write_gguf import FOLDER, MODELS, PROMPT
from tests.e2e.test_quantization import SCORED, error_against, score
from tests.support.checkpoints import refusal
from tests.support.engine import generate, greedy, runner_of
from tests.support.estimate import estimate_model
from tests.support.gguf_files import changed, from_published_llama, stored
from tests.support.hub import SMOLLM, downloaded
from tests.support.ranks import ranks
from tests.support.scenarios import small_engine
from tests.support.server import serve


def truth(name):
    return load_file(FOLDER / "logits.safetensors")[name].log_softmax(1)


def error_of(device, name, path=None, **settings):
    output = score(device, path or FOLDER / f"{name}.gguf", PROMPT, **settings)
    return error_against(truth(name), output)


def exhaustive(*values, **settings):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **settings)


# CI has time for one engine for each of the newer families. The first two get theirs on the cpu.
LEFT_OUT = ("qwen35", "gemma4", "gemma4-moe", "qwen35-moe-routed")


@pytest.mark.parametrize("name", [exhaustive(x) if x in LEFT_OUT else x for x in MODELS])
def test_each_family_gives_the_logits_of_its_original(name):
    """Q5_0 is rounded to 8 bits, and every other type here keeps its values."""
    assert error_of("reference", name) < (0.03 if MODELS[name][1] == "Q5_0" else 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen35-moe", "gemma4-moe"])
def test_reordered_tensors_can_be_expanded_to_floats(name):
    assert 1e-3 < error_of("reference", name, quantization="int8") < 0.03


@pytest.mark.version_sensitive
@pytest.mark.parametrize(
    "name", ["qwen3-moe", "llama-mixed", "qwen2", "gemma3", "qwen35", "gemma4"]
)
def test_the_cpu_runs_them_without_a_copy_in_floats(name):
    with small_engine(FOLDER / f"{name}.gguf") as llm:
        (output,) = generate(llm, [PROMPT], SCORED)
        left = [key for key, x in runner_of(llm).model.named_parameters() if x.dim() > 1]
        generate(llm, [PROMPT, PROMPT[:9]], greedy(6))  # These steps check their replays.
    assert [key for key in left if ".gate." not in key and ".conv1d." not in key] == []
    assert error_against(truth(name), output) < (0.07 if name == "llama-mixed" else 0.02)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("llama", ranks(tensor=2), id="one KV head"),
        pytest.param("qwen3-moe", ranks(tensor=2, pipeline=2), id="experts"),
        exhaustive("qwen35", ranks(tensor=2), id="tiled value heads"),
        exhaustive("qwen35-moe", ranks(tensor=2, pipeline=2), id="rounded tiles"),
        exhaustive("gemma4", ranks(tensor=2), id="an embedding for each layer"),
        exhaustive("gemma4-moe", ranks(tensor=2), id="keys as values"),
    ],
)
def test_ranks_divide_a_file(name, layout):
    with small_engine(FOLDER / f"{name}.gguf", **layout) as llm:
        (output,) = generate(llm, [PROMPT], SCORED)
    assert error_against(truth(name), output) < 0.02


def test_a_model_may_be_split_into_several_files():
    first = changed("qwen3", split_max_tensors=5)
    assert error_of("cpu", "qwen3", first.with_name("model-00002-of-00003.gguf")) < 0.02
    assert "is one of 3 parts" in refusal(first.rename(first.with_name("model.gguf")))
    assert "model-00001-of-00003.gguf" in refusal(first.with_name("model-00003-of-00003.gguf"))


def test_a_file_needs_no_suffix_and_takes_the_flags_that_vllm_once_needed():
    path = changed("qwen3")
    blob = path.rename(path.with_name("sha256-0123"))
    assert error_of("cpu", "qwen3", blob, quantization="gguf", load_format="gguf") < 0.02


def test_a_file_of_floats_can_be_rounded():
    assert 1e-3 < error_of("cpu", "llama-f16", quantization="int8") < 0.03


def test_doctor_counts_the_packed_weights():
    path = FOLDER / "llama-mixed.gguf"
    estimate = estimate_model(str(path), "float32", 256, ["--skip-tokenizer-init"])
    assert path.stat().st_size < estimate.weights.loaded < 1.3 * path.stat().st_size


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3", "blk.0.ffn_up.weight"),
        ("qwen3-moe", "blk.1.ffn_down_exps.weight"),
        ("llama-mixed", "blk.0.attn_k.weight"),
        ("llama-mixed", "output.weight"),
    ],
)
def test_a_faulty_tensor_is_refused_by_name(name, tensor):
    data, kind = stored(name)[1][tensor]
    for faulty, message in [
        (np.full_like(data, 0xFF), "infinite or not a number"),
        (np.concatenate([data, data], -1), "but the file's metadata implies"),
    ]:
        error = refusal(changed(name, tensors={tensor: (faulty, kind)}))
        assert tensor in error
        assert message in error


@pytest.mark.parametrize(
    ("tensor", "message"),
    [("blk.0.attn_k.weight", "k_proj.weight"), ("blk.0.ffn_norm.weight", "post_attention_layer")],
)
def test_a_missing_tensor_is_refused(tensor, message):
    assert message in refusal(changed("qwen3", tensors={tensor: None}))


@pytest.mark.parametrize("tensor", ["blk.0.ffn_down.bias", "blk.0.attn_q_norm.weight"])
def test_a_tensor_that_the_family_lacks_is_refused(tensor):
    norm = stored("qwen2")[1]["output_norm.weight"]
    assert f"a tensor {tensor}, for which" in refusal(changed("qwen2", tensors={tensor: norm}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load_format": "safetensors"}, "--load-format safetensors with a GGUF file"),
        ({"hf_config_path": SMOLLM}, "--hf-config-path with a GGUF file"),
        ({"skip_tokenizer_init": False}, "Add --tokenizer"),
        ({"speculative_config": {"model": "a.gguf"}}, "a GGUF file as a drafter"),
        ({"speculative_config": {"method": "mtp"}}, "MTP with a GGUF file"),
    ],
)
def test_refused_settings(settings, message):
    assert message in refusal(FOLDER / "qwen3.gguf", **settings)


def test_a_name_on_the_hub_is_refused_with_the_way_out():
    with pytest.raises(PluginError, match="hf download"), small_engine("someone/model/a.gguf"):
        pass


@pytest.mark.exhaustive
def test_a_file_alone_is_enough_to_serve_a_chat(tmp_path):
    path = str(from_published_llama(SMOLLM))
    messages = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
    text = "In 1969,  we're   «naïve» 🙂\n\n<|im_end|>12345"
    with serve(path, "--max-model-len=256", log=tmp_path / "log") as server:

        def post(route, **body):
            response = httpx.post(server.url + route, json={"model": path, **body}, timeout=60)
            return response.raise_for_status().json()

        answer = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=100)
        tokens = post("/tokenize", prompt=text)["tokens"]
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert tokens == AutoTokenizer.from_pretrained(downloaded(SMOLLM)).encode(text)
    assert "'temperature': 0.25" in server.log.read_text()

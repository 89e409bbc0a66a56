"""Seeded encoders, and decoders that pool, against transformers."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import PoolingParams
from vllm.exceptions import VLLMValidationError

from backend_plugin.core.errors import UnsupportedError
from tests.support.engine import counter, engine, inspect_in_process, on_device, runner_of
from tests.support.estimate import estimate_model
from tests.support.patches import forced
from tests.support.pooling import (
    assert_hidden_states_match,
    assert_pooled,
    check_encoder,
    encoder_engine,
    pool,
    pooling_engine,
    seeded,
    true_hidden,
    true_logits,
)
from tests.support.scenarios import PROMPTS
from tests.support.tiny_models import tiny_model
from tests.support.truth import true_model

BROKEN_TOKEN = 7


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("roberta", "cpu"),
        ("modernbert", "cpu"),
        pytest.param("modernbert", "reference", marks=pytest.mark.exhaustive),
    ],
)
def test_an_encoders_hidden_states(name, device):
    assert on_device(device, check_encoder, name) == device


@pytest.mark.version_sensitive
def test_an_encoders_text_is_never_cut_into_chunks():
    with encoder_engine("bert", long_prefill_token_threshold=4) as llm:
        assert_hidden_states_match(llm, "bert", PROMPTS)


def test_an_encoder_on_two_ranks():
    with encoder_engine("bert", tensor_parallel_size=2) as llm:
        assert_hidden_states_match(llm, "bert", PROMPTS)


def test_a_classifiers_head_gives_the_same_bits_in_any_batch():
    name = "xlm-roberta-classifier"
    with encoder_engine(name, task="classify") as llm:
        logits = pool(llm, PROMPTS, "classify")
        together = pool(llm, PROMPTS, "classify", use_activation=True)
        alone = [pool(llm, [prompt], "classify", use_activation=True)[0] for prompt in PROMPTS]
    assert_pooled(logits, [true_logits(name, prompt) for prompt in PROMPTS])
    assert_pooled(together, [row.softmax(-1) for row in logits])
    assert all(map(torch.equal, alone, together))


def test_torchs_layers_reach_the_device_only_with_their_patch():
    def classes_of_torch():
        with encoder_engine("xlm-roberta-classifier", task="classify") as llm:
            found = set(map(type, runner_of(llm).model.modules()))
        return found & {torch.nn.LayerNorm, torch.nn.Linear}

    assert classes_of_torch() == set()
    with forced("torch_layers_on_device", False):
        assert classes_of_torch() == {torch.nn.LayerNorm, torch.nn.Linear}


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_decoder_embeds_in_chunks_and_from_cached_prefixes(stages):
    with pooling_engine(seeded("qwen3")[1], convert="embed", pipeline_parallel_size=stages) as llm:
        first, again = pool(llm, PROMPTS, "embed"), pool(llm, PROMPTS, "embed")
        assert counter(llm, "prefix_cache_hits") >= 144
    assert_pooled(first, [true_hidden("qwen3", prompt)[-1] for prompt in PROMPTS])
    assert all(map(torch.equal, first, again))


def test_a_hybrid_carries_its_state_from_chunk_to_chunk():
    model = tiny_model("granite-hybrid")
    with pooling_engine(model, convert="embed", tokenizer=seeded("qwen3")[1]) as llm:
        vectors = pool(llm, PROMPTS, "embed")
    with torch.no_grad():
        outputs = [true_model(model).base_model(torch.tensor([prompt])) for prompt in PROMPTS]
    assert_pooled(vectors, [output.last_hidden_state[0, -1] for output in outputs])


def test_token_outputs_survive_chunks_and_a_preemption():
    config = {"task": "token_embed"}
    with pooling_engine(seeded("qwen3")[1], convert="embed", pooler_config=config) as llm:
        for _ in range(2):  # the second time, no cached prefix may stand in for its tokens
            assert_hidden_states_match(llm, "qwen3", PROMPTS)
        core, params = llm.llm_engine, PoolingParams(task="token_embed", use_activation=False)
        core.add_request("preempted", {"prompt_token_ids": PROMPTS[0]}, params)
        assert core.step() == []
        core.reset_prefix_cache(reset_running_requests=True)
        (output,) = [output for _ in range(3) for output in core.step()]
        assert counter(llm, "num_preemptions") == 1
    assert_pooled(output.outputs.data, true_hidden("qwen3", PROMPTS[0]))


def test_a_decoder_classifies_and_its_head_is_not_rounded():
    name = "qwen3-classifier"
    with pooling_engine(seeded(name)[1]) as llm:
        assert_pooled(pool(llm, PROMPTS, "classify"), [true_logits(name, p) for p in PROMPTS])
    with pooling_engine(seeded(name)[1], quantization="int4") as llm, torch.inference_mode():
        weight = runner_of(llm).model.score(torch.eye(64)).T
    assert torch.equal(weight, seeded(name)[0].score.weight)


def test_a_language_model_reranks_by_two_tokens_as_qwen3s_reranker_does():
    no, yes = 77, 300
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": [f"t{no}", f"t{yes}"],
        "is_original_qwen3_reranker": True,
    }
    with pooling_engine(seeded("qwen3")[1], hf_overrides=overrides) as llm:
        scores = pool(llm, PROMPTS, "classify")
    logits = [true_logits("qwen3", prompt)[-1] for prompt in PROMPTS]
    assert_pooled(scores, [(row[yes] - row[no])[None] for row in logits])


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """An encoder in which one token's embedding is NaN."""
    folder = tmp_path_factory.mktemp("broken")
    shutil.copytree(seeded("bert")[1], folder, dirs_exist_ok=True)
    weights = load_file(folder / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][BROKEN_TOKEN] = math.nan
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.version_sensitive
def test_an_output_that_is_not_finite_fails_only_its_request(broken):
    prompts = [{"prompt_token_ids": tokens} for tokens in (PROMPTS[1], [20, BROKEN_TOKEN])]
    with engine(broken, max_model_len=256) as llm:
        try:
            reason = llm.embed(prompts, use_tqdm=False)[1].error.message
        except VLLMValidationError as error:  # where an output cannot carry an error
            reason = str(error)
        assert "NaN or infinite" in reason
        assert_pooled(pool(llm, PROMPTS[1:2], "embed"), [true_hidden("bert", PROMPTS[1])[0]])
        with (
            forced("pooling_requests_fail_alone", False),
            pytest.raises(AssertionError, match=r"^$"),
        ):
            llm.embed(prompts, use_tqdm=False)


@pytest.mark.exhaustive
def test_a_server_answers_such_a_request_with_its_cause(broken, tmp_path):
    import httpx

    from tests.support.server import serve

    with serve(broken, log=tmp_path / "log") as server:
        failed, sound = (
            httpx.post(f"{server.url}/v1/embeddings", json={"input": [[20, token]]})
            for token in (BROKEN_TOKEN, 30)
        )
    assert (failed.status_code, sound.status_code) == (400, 200)
    assert "NaN or infinite" in failed.text


def test_kv_transfer_is_refused():
    transfer = {"kv_connector": "MooncakeConnector", "kv_role": "kv_both"}
    with (
        pytest.raises(UnsupportedError, match="KV transfer with a pooling model"),
        pooling_engine(seeded("qwen3")[1], convert="embed", kv_transfer_config=transfer),
    ):
        pass


def test_doctor_sizes_an_encoder():
    with inspect_in_process():
        estimate = estimate_model(seeded("bert")[1], "float32", 256)
    assert (estimate.cache_bytes(), estimate.demand.one_request) == (0, 0)
    assert estimate.demand.activations > 0

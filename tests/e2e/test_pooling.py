"""Published embedders, rerankers and taggers, against sentence-transformers and transformers."""

import base64
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import httpx
import numpy as np
import pytest
import torch

from tests.support.engine import engine, runner_of
from tests.support.patches import forced
from tests.support.replay import checking_replays
from tests.support.server import serve

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TAGGER = "dslim/bert-base-NER"

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants.",
    "It was a cold morning, and the harbour was empty. " * 9,
    "x",
    "Berlin is well known for its museums.",
    "Größe zählt nicht. 大小不重要。",
]
TOO_LONG = "The harbour was empty, but the market was full. " * 80


@cache
def embedder(model):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(model, device="cpu")


@cache
def true_scores():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in TEXTS])


def lowest_cosine(vectors, texts, model=MINILM):
    truth = embedder(model).encode(texts, convert_to_tensor=True)
    return torch.cosine_similarity(torch.tensor(vectors), truth).min().item()


def embed(llm, texts):
    return [output.outputs.embedding for output in llm.embed(texts, use_tqdm=False)]


def published(model, **settings):
    return engine(model, **{"dtype": "auto", "max_model_len": None, **settings})


@pytest.mark.version_sensitive
@pytest.mark.parametrize(("quantization", "cosine"), [(None, 0.999), ("int8", 0.995)])
def test_an_embedding_is_right_and_has_the_same_bits_in_any_batch(quantization, cosine):
    with checking_replays(), published(MINILM, quantization=quantization) as llm:
        together = embed(llm, TEXTS)
        assert [embed(llm, [text])[0] for text in TEXTS] == together
        # These have the same number of tokens, and so share a recording.
        for _ in range(3):
            assert embed(llm, [TEXTS[2], TEXTS[3]]) == together[2:4]
            assert embed(llm, [TEXTS[3], TEXTS[2]]) == together[3:1:-1]
        assert runner_of(llm).calls.checked >= 2
    assert lowest_cosine(together, TEXTS) >= cosine


@pytest.mark.exhaustive
def test_a_multilingual_embedder():
    with published(MULTILINGUAL) as llm:
        assert lowest_cosine(embed(llm, TEXTS), TEXTS, MULTILINGUAL) >= 0.999


@pytest.mark.version_sensitive
def test_a_reranker_sees_which_text_each_token_belongs_to():
    def score(texts):
        return [out.outputs.score for out in llm.score(QUERY, texts, use_tqdm=False)]

    with checking_replays(), published(RERANKER, dtype="float32") as llm:
        together = score(TEXTS)
        assert [score([text])[0] for text in TEXTS[2:4] * 5] == together[2:4] * 5
        assert runner_of(llm).calls.checked >= 2
    np.testing.assert_allclose(together, true_scores(), atol=1e-3)


def test_a_tagger_labels_each_token():
    from transformers import AutoModelForTokenClassification

    texts = ["My name is Wolfgang and I live in Berlin.", TEXTS[1]]
    with published(TAGGER) as llm:
        outputs = llm.encode(texts, pooling_task="token_classify", use_tqdm=False)
    model = AutoModelForTokenClassification.from_pretrained(TAGGER)
    for output in outputs:
        with torch.no_grad():
            truth = model(torch.tensor([output.prompt_token_ids])).logits[0].softmax(-1)
        torch.testing.assert_close(output.outputs.data, truth, rtol=0, atol=0.01)
    labels = {model.config.id2label[int(row.argmax())] for row in outputs[0].outputs.data}
    assert labels == {"O", "B-PER", "B-LOC"}


@pytest.mark.parametrize("slow_float16", [True, False])
def test_the_default_dtype_follows_the_cpu_only_with_its_patch(monkeypatch, slow_float16):
    from dataclasses import replace

    from vllm.config import ModelConfig
    from vllm.plugins import load_general_plugins

    from backend_plugin.host.current import current_device
    from tests.support.engine import inspect_in_process

    load_general_plugins()
    device = current_device()
    capabilities = replace(device.capabilities, slow_float16=slow_float16)
    monkeypatch.setattr(device, "capabilities", capabilities)
    with inspect_in_process():
        assert ModelConfig(MINILM).dtype == (torch.bfloat16 if slow_float16 else torch.float16)
        assert ModelConfig(MINILM, dtype="float16").dtype == torch.float16
        with forced("pooling_in_bfloat16", False):
            assert ModelConfig(MINILM).dtype == torch.float16


def post(server, route, **body):
    return httpx.post(f"{server.url}{route}", json=body, timeout=60)


def test_the_routes_of_an_embedder(tmp_path):
    def vectors(**body):
        response = post(server, "/v1/embeddings", **body)
        assert response.is_success, response.text
        return [item["embedding"] for item in response.json()["data"]]

    flags = ["--hf-overrides", '{"is_matryoshka": true}']
    with serve(MINILM, *flags, log=tmp_path / "log") as server:
        whole = vectors(input=TEXTS)
        with ThreadPoolExecutor(4) as clients:
            assert list(clients.map(lambda text: vectors(input=text)[0], TEXTS * 4)) == whole * 4
        assert lowest_cosine(whole, TEXTS) >= 0.999

        (encoded,) = vectors(input=TEXTS[0], encoding_format="base64")
        assert np.array_equal(np.frombuffer(base64.b64decode(encoded), "<f4"), np.float32(whole[0]))
        first = torch.nn.functional.normalize(torch.tensor(whole)[:, :32])
        torch.testing.assert_close(torch.tensor(vectors(input=TEXTS, dimensions=32)), first)

        refused = post(server, "/v1/embeddings", input=TOO_LONG)
        assert refused.status_code == 400
        assert "256" in refused.text
        truncated = vectors(input=TOO_LONG, truncate_prompt_tokens=-1)
        assert lowest_cosine(truncated, [TOO_LONG]) >= 0.999
        for tokens in ([], [101, 30522], [101, -1]):
            assert post(server, "/v1/embeddings", input=[tokens]).status_code == 400

        (pooled,) = post(server, "/pooling", input=TEXTS[0]).json()["data"]
        assert np.array_equal(np.float32(pooled["data"]), np.float32(whole[0]))
        (score,) = post(server, "/score", text_1=TEXTS[0], text_2=TEXTS[3]).json()["data"]
        assert score["score"] == pytest.approx(np.dot(whole[0], whole[3]), abs=1e-5)
        assert post(server, "/v1/completions", prompt="Hello").status_code == 404
    assert "Attempted to load weight" not in server.log.read_text()


def test_the_routes_of_a_reranker(tmp_path):
    with serve(RERANKER, log=tmp_path / "log") as server:
        ranked = post(server, "/rerank", query=QUERY, documents=TEXTS, top_n=2).json()["results"]
        scored = post(server, "/score", text_1=QUERY, text_2=TEXTS).json()["data"]
        (classified,) = post(server, "/classify", input=TEXTS[0]).json()["data"]
    assert [result["index"] for result in ranked] == [0, 3]
    assert ranked[0]["relevance_score"] == scored[0]["score"]
    np.testing.assert_allclose([item["score"] for item in scored], true_scores(), atol=0.15)
    assert classified["num_classes"] == 1

"""Whisper, on speech from espeak-ng and against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher

import httpx
import numpy as np
import pytest

from backend_plugin.core.errors import UnsupportedError
from tests.support.engine import assert_same, engine, greedy, on_device, runner_of
from tests.support.server import serve
from tests.support.speech import (
    ENGLISH,
    RATE,
    WHISPER,
    assert_transcribed_as_by_transformers,
    check_seeded_whisper,
    noise,
    request,
    samples_of,
    seeded_whisper,
    spoken,
    whisper_engine,
    words,
)

SENTENCES = [
    "Today it is cold, and I would like a cup of coffee.",
    "Please open the window and close the door.",
    "My brother works in a small hospital near the station.",
]
STORY = (
    f"{' '.join(SENTENCES)} Every morning he takes the train to the city. In the evening we eat "
    "dinner together and talk about the day. On Sunday we like to walk in the park with our "
    "children. They play with the dog, and we sit under a big tree. Next summer we want to travel "
    "to Italy and visit our old friends. They live in a beautiful house near the sea."
)


def assert_says(text, expected):
    """The voice is a machine's, so the smallest Whisper mishears a word now and then."""
    assert SequenceMatcher(None, words(text), words(expected), False).ratio() >= 0.75, text


@pytest.mark.version_sensitive
def test_whisper_matches_transformers():
    clips = [samples_of(text) for text in SENTENCES[:2]]
    with engine(WHISPER, max_model_len=448) as llm:
        outputs = llm.generate(list(map(request, clips)), greedy(40, ignore_eos=False))
    assert_transcribed_as_by_transformers(WHISPER, clips, outputs)
    assert_says(outputs[1].outputs[0].text, SENTENCES[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_whisper_small(quantization):
    settings = {"dtype": "auto", "max_model_len": 448, "quantization": quantization}
    with engine("openai/whisper-small", **settings) as llm:
        prompts = [request(samples_of(text)) for text in SENTENCES]
        outputs = llm.generate(prompts, greedy(40, ignore_eos=False))
    assert [words(out.outputs[0].text) for out in outputs] == list(map(words, SENTENCES))


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cpu", {}),
        pytest.param("reference", {}, marks=pytest.mark.exhaustive),
        pytest.param(
            "cpu",
            {
                "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
                "additional_config": {"adaptive_drafting": False},
            },
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["cpu", "reference", "ngram"],
)
def test_late_and_preempted_requests_hear_their_own_audio(device, settings):
    assert on_device(device, check_seeded_whisper, **settings) == device


@pytest.mark.exhaustive
def test_two_ranks():
    clips = [noise(0), noise(1)]
    with whisper_engine(tensor_parallel_size=2) as llm:
        outputs = llm.generate(list(map(request, clips)), greedy())
    assert_transcribed_as_by_transformers(seeded_whisper(), clips, outputs)


def test_a_clip_has_the_same_bits_in_any_batch_and_a_bad_one_fails_alone():
    prompts = [request(noise(seed)) for seed in range(2)]
    with whisper_engine(dtype="bfloat16", quantization="int8") as llm:
        model, encoded = runner_of(llm).model, []
        embed = model.embed_multimodal
        model.embed_multimodal = lambda **inputs: encoded.append(1) or embed(**inputs)
        alone = [llm.generate(prompt, greedy())[0] for prompt in prompts]
        bad = [request(np.full(4000, 3e38, "f")), {"prompt": ENGLISH}]
        first, overflowing, silent, second = llm.generate([prompts[0], *bad, prompts[1]], greedy())
        assert runner_of(llm).calls.checked > 0
    assert_same([first, second], alone, tolerance=0)
    assert "audio gave embeddings that are NaN" in overflowing.outputs[0].stop_reason
    assert "has no audio" in silent.outputs[0].stop_reason
    assert len(encoded) == 3  # each clip once


def test_a_drafter_is_refused():
    speculation = {"method": "draft_model", "model": seeded_whisper(), "num_speculative_tokens": 2}
    with (
        pytest.raises(UnsupportedError, match="speculative-config with Whisper"),
        whisper_engine(speculative_config=speculation),
    ):
        pass


def test_the_audio_routes(tmp_path):
    def send(audio, route="transcriptions", **fields):
        files, url = {"file": ("speech.wav", audio)}, f"{server.url}/v1/audio/{route}"
        return httpx.post(url, files=files, data={"temperature": 0, **fields}, timeout=120)

    def transcribe(text, **fields):
        return send(spoken(text), **fields).json()["text"]

    with serve(WHISPER, log=tmp_path / "log") as server:
        alone = [transcribe(text, language="en") for text in SENTENCES]
        for heard, text in zip(alone, SENTENCES, strict=True):
            assert_says(heard, text)
        with ThreadPoolExecutor(3) as clients:  # these also detect the language
            assert list(clients.map(transcribe, SENTENCES)) == alone

        lines = send(spoken(SENTENCES[0]), language="en", stream=True).text.split("\n\n")
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert len(chunks) > 1
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == alone[0]

        assert len(samples_of(STORY)) > 30 * RATE
        assert_says(transcribe(STORY, language="en"), STORY)
        beams = {"use_beam_search": True, "n": 2, "max_completion_tokens": 4}
        assert transcribe(SENTENCES[1], language="en", **beams).startswith(" Please open")

        spanish = spoken("Muchas gracias por su ayuda.", "es")
        assert "thank" in words(send(spanish, "translations", language="es").json()["text"])
        for unreadable in (b"", b"not audio"):
            assert send(unreadable).status_code == 400
        assert transcribe(SENTENCES[1], language="en") == alone[1]

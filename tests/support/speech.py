"""Speech from espeak-ng, a seeded Whisper, and what transformers makes of a clip."""

import io
import re
import subprocess
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from tests.support.engine import counter, engine, greedy, runner_of
from tests.support.replay import checking_replays
from tests.support.tiny_models import model_folder, roughen
from tests.support.tools import require_tool

RATE = 16_000
WHISPER = "openai/whisper-tiny"
ENGLISH = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


@cache
def spoken(text, voice="en-us"):
    """A WAV file, at espeak-ng's own 22,050 samples a second."""
    command = [require_tool("espeak-ng"), "-v", voice, "-s", "140", "--stdout", "--stdin"]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout


def samples_of(text):
    import soundfile
    import soxr

    return soxr.resample(*soundfile.read(io.BytesIO(spoken(text)), dtype="float32"), RATE)


def words(text):
    return re.findall(r"\w+", text.lower())


def noise(seed):
    return np.random.default_rng(seed).normal(0, 0.02 * 3**seed, RATE * (seed + 1)).astype("f")


def request(samples, prompt=ENGLISH):
    return {"prompt": prompt, "multi_modal_data": {"audio": (samples, RATE)}}


@cache
def seeded_whisper():
    """The folder of a small Whisper that hears 4 seconds, with the real tokenizer."""
    from transformers import AutoConfig, AutoProcessor, WhisperForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 128, "max_source_positions": 200, "max_target_positions": 32}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    config = AutoConfig.from_pretrained(WHISPER, init_std=0.2, **sizes)
    folder = model_folder("whisper")
    roughen(WhisperForConditionalGeneration(config)).save_pretrained(folder)
    processor = AutoProcessor.from_pretrained(WHISPER)
    processor.feature_extractor = type(processor.feature_extractor)(chunk_length=4)
    processor.save_pretrained(folder)
    return str(folder)


@cache
def _true_whisper(model):
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    return (
        WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32).eval(),
        AutoProcessor.from_pretrained(model).feature_extractor,
    )


@torch.no_grad()
def assert_transcribed_as_by_transformers(model, clips, outputs, tolerance=2e-3):
    """Each token is the likeliest, and has the right logprob."""
    network, extract = _true_whisper(model)
    for clip, output in zip(clips, outputs, strict=True):
        prompt, completion = output.prompt_token_ids, output.outputs[0]
        features = extract(clip, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = torch.tensor([[*prompt, *completion.token_ids][:-1]])
        logits = network(features, decoder_input_ids=tokens).logits[0, len(prompt) - 1 :]
        rows = zip(logits.log_softmax(-1), completion.token_ids, completion.logprobs, strict=True)
        assert completion.token_ids
        for truth, token, scores in rows:
            assert truth.max() - truth[token] <= tolerance
            assert abs(scores[token].logprob - truth[token]) <= tolerance


@contextmanager
def whisper_engine(**settings):
    with checking_replays(), engine(seeded_whisper(), max_model_len=32, **settings) as llm:
        yield llm


def serve_late_and_preempted(llm):
    """Requests arrive while others decode, and all are then preempted. One prompt is one token."""
    clips, prompts = [noise(seed) for seed in range(3)], [ENGLISH, "<|startoftranscript|>", ENGLISH]
    core, finished = llm.llm_engine, {}
    for step in range(100):
        if step in (0, 2, 4):
            core.add_request(str(step), request(clips[step // 2], prompts[step // 2]), greedy(14))
        if step == 6:
            core.reset_prefix_cache(reset_running_requests=True)
        if core.has_unfinished_requests():
            finished |= {out.request_id: out for out in core.step() if out.finished}
    assert counter(llm, "num_preemptions") >= 2
    return clips, [finished[name] for name in "024"]


def check_seeded_whisper(**settings):
    """Compares it with transformers, and returns the name of the device."""
    with whisper_engine(**settings) as llm:
        clips, outputs = serve_late_and_preempted(llm)
        device = runner_of(llm).device.name
    assert_transcribed_as_by_transformers(seeded_whisper(), clips, outputs)
    return device

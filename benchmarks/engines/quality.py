"""What rounding costs in perplexity. Every engine scores the same tokens."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.engines.lab import Lab
from benchmarks.engines.report import Comparison
from benchmarks.engines.resources import predicted_weight_bytes
from benchmarks.engines.work import model_folder

_CHUNKS, _CHUNK_TOKENS = 8, 512
_compare = partial(Comparison, less_is_better=True)


def perplexity(lab: Lab) -> Iterator[Comparison]:
    exact = [_ours(lab, "360M")]
    rounded = [_ours(lab, "360M", quantization="int8")]
    yield _compare("Perplexity, int8", "", rounded, "Our bf16", exact, 1.01)
    rounded = [_ours(lab, "360M", kv_cache_dtype="int8_per_token_head")]
    yield _compare("Perplexity, 8-bit cache", "", rounded, "Our bf16", exact)


def perplexity_in_4_bits(lab: Lab) -> Iterator[Comparison]:
    assert lab.text
    file = lab.gguf("1.7B", "Q4_K_M")
    theirs = [lab.llama_on(file).perplexity(lab.text, _CHUNKS, _CHUNK_TOKENS)]
    yield _compare("Perplexity, 1.7B Q4_K_M", "", [_ours(lab, file)], "llama.cpp", theirs, 1.01)
    rounded, peer = [_ours(lab, "1.7B", quantization="int4")], "llama.cpp Q4_K_M"
    yield _compare("Perplexity, 1.7B int4", "", rounded, peer, theirs, 1)
    yield _compare("Perplexity, 1.7B int4", "", rounded, "Our bf16", [_ours(lab, "1.7B")])
    size = predicted_weight_bytes(model_folder("1.7B"), "int4") / 1e9
    yield _compare("Weights, 1.7B int4", "GB", [size], peer, [file.stat().st_size / 1e9], 1)


def _ours(lab: Lab, model: str | Path, **settings: Any) -> float:
    assert lab.text
    with lab.ours(model, **settings) as engine:
        return engine.perplexity(lab.text, _CHUNKS, _CHUNK_TOKENS)

"""What rounding costs in perplexity. Every engine scores the same tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.engines.lab import Lab
from benchmarks.engines.report import Comparison

_CHUNKS, _CHUNK_TOKENS = 8, 512
_compare = partial(Comparison, less_is_better=True)


def perplexity(lab: Lab) -> Iterator[Comparison]:
    assert lab.text
    passage = (lab.text, _CHUNKS, _CHUNK_TOKENS)

    def ours(size: str, **settings: Any) -> float:
        with lab.ours(size, **settings) as engine:
            return engine.perplexity(*passage)

    exact = [ours("360M")]
    rounded = [ours("360M", quantization="int8")]
    yield _compare("Perplexity, int8", "", rounded, "Our bf16", exact, 1.01)
    rounded = [ours("360M", kv_cache_dtype="int8_per_token_head")]
    yield _compare("Perplexity, 8-bit cache", "", rounded, "Our bf16", exact)

    own = ours("1.7B", quantization="int4") / ours("1.7B")
    q4_0, bf16 = (lab.llama("1.7B", kind).perplexity(*passage) for kind in ("Q4_0", "BF16"))
    yield _compare("Perplexity, 1.7B int4", "× bf16", [own], "llama.cpp Q4_0", [q4_0 / bf16], 1)

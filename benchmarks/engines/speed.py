"""Tokens per second, against the peers."""

from collections.abc import Iterator
from functools import partial

from benchmarks.compressed_checkpoint import W8A8, write_compressed
from benchmarks.engines.lab import Lab
from benchmarks.engines.report import Comparison
from benchmarks.engines.work import (
    BATCH,
    DECODE,
    LONG_DECODE,
    PREFILL,
    SHORT_PREFILL,
    model_folder,
    weight_bytes,
)
from benchmarks.speculation import read_questions

_EVERY_QUESTION, _ANSWER_TOKENS = 10, 128  # one of each of MT-Bench's eight categories
_VLLM, _LLAMA = "vLLM CPU, compiled", "llama.cpp BF16"


def compare_speeds(
    work: str, ours: list[float], baseline: str, theirs: list[float], target: float | None = None
) -> Comparison:
    return Comparison(work, "tok/s", ours, baseline, theirs, target, charted=target is not None)


def bfloat16(lab: Lab) -> Iterator[Comparison]:
    llama = lab.llama("360M")
    with lab.ours("360M") as ours, lab.vllm(model_folder("360M")) as vllm:
        engines = (ours.warmed(), vllm.warmed(), llama)
        limit, own, *others = lab.in_turns(
            lambda: lab.measure_limits().bytes_per_second / weight_bytes("360M"),
            *(partial(each.speed, DECODE) for each in engines),
            times=DECODE.repeats,
        )
        yield Comparison("Decode", "tok/s", own, "Bandwidth limit", limit, 0.85)
        for name, theirs in zip((_VLLM, _LLAMA), others, strict=True):
            yield compare_speeds("Decode", own, name, theirs, 1.15)
        own, *others = lab.speeds(PREFILL, *engines)
        yield compare_speeds("Prefill 2048", own, _VLLM, others[0], 1.15)
        yield compare_speeds("Prefill 2048", own, _LLAMA, others[1])
        for title, work in (("16 × (256 in, 64 out)", BATCH), ("Decode at 4096", LONG_DECODE)):
            own, theirs = lab.speeds(work, ours, vllm)
            yield compare_speeds(title, own, _VLLM, theirs, 1.3)


def small_model(lab: Lab) -> Iterator[Comparison]:
    with lab.ours("135M") as ours:
        own, theirs = lab.speeds(DECODE, ours.warmed(), lab.llama("135M"))
    yield compare_speeds("Decode, 135M", own, _LLAMA, theirs, 1.15)


def avx2(lab: Lab) -> Iterator[Comparison]:
    """The peer keeps every instruction of this CPU."""
    with lab.ours("360M", isa="avx2") as ours:
        own, theirs = lab.speeds(DECODE, ours.warmed(), lab.llama("360M"))
        yield compare_speeds("Decode, ours held to AVX2", own, _LLAMA, theirs)
        with lab.ours("360M", isa="avx2", quantization="int4") as narrow:
            own, wide = lab.speeds(SHORT_PREFILL, narrow.warmed(), ours)
    yield Comparison("Prefill 512, int4 on AVX2", "tok/s", own, "Our bf16 on AVX2", wide, 1.6)


def two_ranks(lab: Lab) -> Iterator[Comparison]:
    """They divide the same cores. The 1.7B is the only size whose heads divide by two."""
    each = {"threads": max(lab.threads // 2, 1)}
    with (
        lab.ours("1.7B", tensor_parallel_size=2, additional_config=each) as two,
        lab.ours("1.7B") as one,
    ):
        engines = two.warmed(), one.warmed()
        for title, work in (("Decode", DECODE), ("Prefill 512", SHORT_PREFILL)):
            own, other = lab.speeds(work, *engines)
            yield Comparison(f"{title}, 1.7B on two ranks", "tok/s", own, "One rank", other, 0.87)


def int8(lab: Lab) -> Iterator[Comparison]:
    checkpoint = lab.kept("360M-W8A8", partial(write_compressed, model_folder("360M"), scheme=W8A8))
    llama = lab.llama("360M", "Q8_0")
    with lab.ours("360M", quantization="int8") as ours, lab.vllm(checkpoint) as vllm:
        own, theirs = lab.speeds(DECODE, ours.warmed(), llama)
        yield compare_speeds("Decode, int8", own, "llama.cpp Q8_0", theirs, 1.2)
        own, theirs = lab.speeds(PREFILL, ours, vllm.warmed())
        yield compare_speeds("Prefill 2048, int8", own, "vLLM CPU W8A8, compiled", theirs, 1.2)


def int4(lab: Lab) -> Iterator[Comparison]:
    llama = lab.llama("1.7B", "Q4_0")
    with lab.ours("1.7B", quantization="int4") as ours:
        own, theirs = lab.speeds(DECODE, ours.warmed(), llama)
    yield compare_speeds("Decode, 1.7B int4", own, "llama.cpp Q4_0", theirs, 1.1)


def speculation(lab: Lab) -> Iterator[Comparison]:
    """Each question is a round."""
    assert lab.questions
    drafter = {"model": str(model_folder("135M")), "num_speculative_tokens": 4}
    with lab.ours("1.7B", speculative_config=drafter) as drafted, lab.ours("1.7B") as plain:
        speeds: list[list[float]] = [[], []]
        for engine in (drafted, plain):
            engine.ask("chat", question="Tell me about the sea.", max_tokens=32)
        for question in read_questions(lab.questions)[::_EVERY_QUESTION]:
            for engine, figures in zip((drafted, plain), speeds, strict=True):
                answer = engine.ask("chat", question=question, max_tokens=_ANSWER_TOKENS)
                figures.append(answer["tokens"] / answer["seconds"])
    yield compare_speeds(
        "MT-Bench, 1.7B with the 135M", speeds[0], "our plain decode", speeds[1], 1.6
    )

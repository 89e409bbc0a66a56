"""The quantized formats on SmolLM2-1.7B: their speed, and the time that rounding on load takes."""

from collections.abc import Iterator
from functools import partial

from benchmarks.compressed_checkpoint import FP8_BLOCKS, write_compressed
from benchmarks.engines.lab import Lab
from benchmarks.engines.report import Comparison
from benchmarks.engines.speed import compare_speeds
from benchmarks.engines.work import DECODE, model_folder, weight_bytes

_TIMED_WORKER = "benchmarks.engines.timed_worker.TimedWorker"
_ROUNDING_SECONDS = 5  # the most that a billion weights may take


def fp8(lab: Lab) -> Iterator[Comparison]:
    write = partial(write_compressed, model_folder("1.7B"), scheme=FP8_BLOCKS)
    with lab.ours(lab.kept("1.7B-FP8", write)) as small, lab.ours("1.7B") as plain:
        own, theirs = lab.speeds(DECODE, small.warmed(), plain.warmed())
    yield compare_speeds("Decode, 1.7B FP8", own, "our bf16", theirs, 1.4)


def q4_k_m(lab: Lab) -> Iterator[Comparison]:
    file = lab.gguf("1.7B", "Q4_K_M")
    with lab.ours(file) as ours:
        own, theirs = lab.speeds(DECODE, ours.warmed(), lab.llama_on(file))
    yield compare_speeds("Decode, 1.7B Q4_K_M", own, "llama.cpp", theirs, 1.2)


def rounding(lab: Lab) -> Iterator[Comparison]:
    """The processor time of rounding, and of the whole load, which also reads and packs."""
    billions = weight_bytes("1.7B") / 2 / 1e9

    def load(quantization: str | None) -> dict[str, float]:
        with lab.ours("1.7B", quantization=quantization, worker_cls=_TIMED_WORKER) as engine:
            return engine.ask("call_worker", method="cpu_seconds")

    def seconds(rounds: list[dict[str, float]], phase: str) -> list[float]:
        return [each[phase] / billions for each in rounds]

    names = ("int4", "int8")
    plain, *rounded = lab.in_turns(*(partial(load, name) for name in (None, *names)))
    compare = partial(Comparison, less_is_better=True)
    for name, rounds in zip(names, rounded, strict=True):
        own, limit = seconds(rounds, "rounding"), [_ROUNDING_SECONDS] * len(rounds)
        yield compare(f"Rounding a billion weights to {name}", "CPU s", own, "The limit", limit, 1)
        own, theirs = seconds(rounds, "loading"), seconds(plain, "loading")
        yield compare(f"Loading a billion weights as {name}", "CPU s", own, "As bf16", theirs)

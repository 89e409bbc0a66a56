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
    """The processor time of loading the model, with its reading and packing.

    The last row rounds nothing, and shows how much of that time any loading takes.
    """
    billions = weight_bytes("1.7B") / 2 / 1e9

    def seconds(quantization: str | None) -> float:
        with lab.ours("1.7B", quantization=quantization, worker_cls=_TIMED_WORKER) as engine:
            return engine.ask("call_worker", method="loading_cpu_seconds") / billions

    names = ("int4", "int8", None)
    figures = lab.in_turns(*(partial(seconds, name) for name in names))
    for name, own in zip(names, figures, strict=True):
        yield Comparison(
            f"Loading a billion weights as {name or 'bf16'}",
            "CPU s",
            own,
            "The limit",
            [_ROUNDING_SECONDS] * len(own),
            1 if name else None,
            less_is_better=True,
        )

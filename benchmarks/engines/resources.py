"""Start-up time, peak memory, and how time and memory grow with the work."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.engines.lab import Engine, Lab
from benchmarks.engines.report import Comparison
from benchmarks.engines.work import Work, cache_bytes_per_token, model_folder, weight_bytes

_compare = partial(Comparison, less_is_better=True)


def start(lab: Lab) -> Iterator[Comparison]:
    def seconds(create: Callable[[], Engine]) -> float:
        begin = time.perf_counter()
        with create():
            return time.perf_counter() - begin

    creators = (
        partial(lab.ours, "360M"),
        partial(lab.vllm, model_folder("360M"), enforce_eager=True),
    )
    for create in creators:  # fills the caches on disk
        seconds(create)
    own, theirs = lab.in_turns(*(partial(seconds, create) for create in creators))
    yield _compare("Start to first token", "s", own, "vLLM CPU, eager", theirs, 1)


def memory(lab: Lab) -> Iterator[Comparison]:
    cache, start = cache_bytes_per_token(model_folder("1.7B")), partial(lab.ours, "1.7B")
    yield peak_memory(lab, "1.7B", start, 2048, weight_bytes("1.7B"), cache, target=1.15)


def peak_memory(
    lab: Lab,
    title: str,
    start: Callable[[], Engine],
    prompt: int,
    weights: int,
    cache_per_token: int,
    target: float,
) -> Comparison:
    """An idle engine is what the 135M's holds beside its weights."""
    with lab.ours("135M") as small:
        idle = small.ask("memory")["now"] - weight_bytes("135M")
    work = Work(1, prompt, 16)
    with start() as large:
        large.generate(work)
        peak = large.ask("memory")["peak"]
    beyond = peak - idle - (work.prompt + work.output) * cache_per_token
    return _compare(
        f"Peak memory, {title}: {peak / 1e9:.2f} GB, less the cache and {idle / 1e9:.2f} GB idle",
        "GB",
        [beyond / 1e9],
        "Its weights",
        [weights / 1e9],
        target,
    )


def predicted_weight_bytes(folder: Path, quantization: str | None) -> int:
    """The size of the weights in memory, as `doctor` works it out from their shapes."""
    command = [
        str(Path(sys.executable).with_name("backend-plugin")),
        "doctor",
        "--json",
        str(folder),
    ]
    flags = ["--skip-tokenizer-init", "--max-model-len=2048"]
    flags += [f"--quantization={quantization}"] if quantization else []
    output = subprocess.run([*command, *flags], stdout=subprocess.PIPE, text=True).stdout
    report = json.loads(output[output.rindex('{\n  "versions"') :])
    if report["problems"]:
        raise SystemExit("\n".join(report["problems"]))
    return report["model"]["weights_bytes"]


def growth(lab: Lab) -> Iterator[Comparison]:
    """Ten times the work, on the 135M. Added memory is beyond a newly started engine's."""
    for subject, small, large in (
        ("tokens of context", Work(1, 800, 64), Work(1, 8000, 64)),
        ("requests", Work(6, 256, 64), Work(60, 256, 64)),
    ):
        sizes = [work.prompt if work.is_decode else work.requests for work in (small, large)]
        title, baseline = f"{sizes[1]} {subject}", f"{sizes[0]} {subject}"
        with lab.ours("135M", enable_prefix_caching=False) as engine:
            # Before any other work, whose pages the smaller would reuse. It also warms the engine.
            before, rises = engine.ask("memory")["now"], []
            for work in (small, large):
                engine.generate(work)
                rises.append((engine.ask("memory")["now"] - before) / 1e6)
            turns = lab.in_turns(*(partial(engine.generate, work) for work in (small, large)))
        if large.is_decode:
            firsts = [[first for first, _ in figures] for figures in turns]
            steps = [[1e3 / large.speed(*each) for each in figures] for figures in turns]
            yield _compare(f"Prefill, {title}", "s", firsts[1], baseline, firsts[0])
            yield _compare(f"Decode step, {title}", "ms", steps[1], baseline, steps[0])
        else:
            totals = [[last for _, last in figures] for figures in turns]
            yield _compare(f"Time, {title}", "s", totals[1], baseline, totals[0])
        yield _compare(f"Added memory, {title}", "MB", [rises[1]], baseline, [rises[0]])

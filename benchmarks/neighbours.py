"""Times the default threads against fixed counts, on an idle machine and beside busy processes."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from backend_plugin.system.machine import Machine
from benchmarks.engines.lab import Engine, vllm_engine
from benchmarks.engines.report import Comparison
from benchmarks.engines.work import Work, model_folder

_DECODE = Work(1, 16, 64)
_BESIDE_NEIGHBOURS = {
    "Decode": _DECODE,
    "Prefill 256": Work(1, 256, 1),
    "8 x (64 in, 32 out)": Work(8, 64, 32),
}
# It ends by itself, should the benchmark be killed.
_BUSY_LOOP = "import time\nend = time.monotonic() + 1800\nwhile time.monotonic() < end: pass"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="135M", help="of SmolLM2")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cpus, threads = len(os.sched_getaffinity(0)), Machine().default_threads()

    def start(**options: int) -> Engine:
        settings = {"additional_config": options, "max_model_len": 512}
        variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        model = model_folder(arguments.size)
        return vllm_engine(Path(sys.executable), variables, model, settings).warmed()

    with start() as default, start(threads=1) as one, start(threads=threads) as every:
        own, fixed = _in_turns(_DECODE, 6 * arguments.rounds, default, every)
        print(_compare("Decode, idle", own, f"{threads} fixed threads", fixed, 1.02), flush=True)
        for count in sorted({1, cpus, 2 * cpus}):
            with _busy_processes(count):
                for name, work in _BESIDE_NEIGHBOURS.items():
                    own, single, fixed = _in_turns(work, arguments.rounds, default, one, every)
                    title = f"{name}, beside {count}"
                    print(_compare(title, own, "One thread", single, 1.2))
                    print(_compare(f"The same on {threads} fixed threads", fixed, "", single, None))
                    sys.stdout.flush()


def _in_turns(work: Work, rounds: int, *engines: Engine) -> list[list[float]]:
    """Each engine's seconds in every round. The order alternates, so that it favours none."""
    seconds: dict[Engine, list[float]] = {engine: [] for engine in engines}
    for number in range(rounds):
        for engine in engines[:: -1 if number % 2 else 1]:
            seconds[engine].append(engine.generate(work)[1])
    return list(seconds.values())


def _compare(
    title: str, own: list[float], baseline: str, theirs: list[float], target: float | None
) -> str:
    return Comparison(title, "s", own, baseline, theirs, target, less_is_better=True).row()


@contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY_LOOP]))
            stack.callback(process.kill)
        yield


if __name__ == "__main__":
    main()

"""Times our ops against vLLM's CPU build, in turns, and prints them beside the machine's limits."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol, TypedDict

from backend_plugin.system.machine import Machine
from benchmarks.contender import Contender, vllm_cpu_variables
from benchmarks.limits import Limits, best_limits, measure_limits

ROTATED_BYTES = 512 * 2**20  # far more than a last-level cache holds
_CASES_PER_LIMIT_RUN = 4  # a busy moment must not pass for the limit


class Workload(Protocol):
    @property
    def read_bytes(self) -> float: ...
    @property
    def flops(self) -> float: ...


class Measurement(TypedDict):
    seconds: float
    error: float  # relative, against float32
    label: str  # the instruction set


def median_seconds(call: Callable[[int], object], turn_seconds: float, least_calls: int) -> float:
    """The contender's side. `call` gets the number of calls before it."""
    times = list[float]()
    while len(times) < least_calls or sum(times) < turn_seconds:
        start = time.perf_counter()
        call(len(times))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(description: str, contender_module: str, cases: Mapping[str, Workload]) -> None:
    """The command line. `contender_module` serves a `Measurement` for each case's name."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peer", type=Path, required=True, help="a Python that has vllm-cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=Machine().default_threads())
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    arguments = parser.parse_args()
    names = [name for name in cases if arguments.only in name]
    if not names:
        parser.error(f"no case's name contains {arguments.only!r}: {'; '.join(cases)}")
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    threads, peer_python = arguments.threads, arguments.peer.absolute()
    module = ["-m", contender_module]
    ours = Contender([sys.executable, *module, "ours"], {"OMP_NUM_THREADS": str(threads)})
    peer = Contender([peer_python, *module, "vllm"], vllm_cpu_variables(peer_python, threads))

    # Both finish starting before anything counts.
    our_label, peer_label = (side.ask(case_name=names[0])["label"] for side in (ours, peer))
    turns: dict[str, list[tuple[Measurement, Measurement]]] = {}
    limit_runs = []
    for index, name in enumerate(names):
        if index % _CASES_PER_LIMIT_RUN == 0:
            limit_runs.append(measure_limits(threads))
        turns[name] = [
            (ours.ask(case_name=name), peer.ask(case_name=name)) for _ in range(arguments.rounds)
        ]
    ours.close()
    peer.close()
    limits = best_limits([*limit_runs, measure_limits(threads)])

    print(f"{threads} threads; ours {our_label}, vLLM {peer_label}; limits {limits}\n")
    print("| Case | Ours | vLLM CPU | Ratio (range) | Share of limit | Error: ours, vLLM |")
    print("|---|---|---|---|---|---|")
    for name, pairs in turns.items():
        print(f"| {name} | {_describe(cases[name], pairs, limits)} |")


def _describe(case: Workload, pairs: list[tuple[Measurement, Measurement]], limits: Limits) -> str:
    own, other = (statistics.median(pair[side]["seconds"] for pair in pairs) for side in (0, 1))
    ratios = [theirs["seconds"] / mine["seconds"] for mine, theirs in pairs]
    least, kind = limits.bound(case.read_bytes, case.flops)
    return (
        f"{own * 1e3:.2f} ms | {other * 1e3:.2f} ms "
        f"| {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}) "
        f"| {least / own:.0%} of {kind} "
        f"| {pairs[0][0]['error']:.4f}, {pairs[0][1]['error']:.4f}"
    )

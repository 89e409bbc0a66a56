"""Times our paged attention against vLLM's CPU op, in turns, beside the machine's limits."""

import argparse
import statistics
import sys
from pathlib import Path

from backend_plugin.core.machine import Machine
from benchmarks.attention_cases import CASES
from benchmarks.contender import Contender, vllm_cpu_variables
from benchmarks.limits import best_limits, measure_limits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="a Python that has vllm-cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    threads, peer_python = Machine().default_threads(), arguments.peer.absolute()
    module = ["-m", "benchmarks.attention_contender"]
    ours = Contender([sys.executable, *module, "ours"], {"OMP_NUM_THREADS": str(threads)})
    peer = Contender([peer_python, *module, "vllm"], vllm_cpu_variables(peer_python, threads))

    turns: dict[str, list[tuple[dict[str, float], dict[str, float]]]] = {name: [] for name in CASES}
    limit_runs = []
    for contender in (ours, peer):  # both finish starting before anything counts
        contender.ask(case_name=next(iter(CASES)))
    for _ in range(arguments.rounds):
        for name in CASES:
            turns[name].append((ours.ask(case_name=name), peer.ask(case_name=name)))
        limit_runs.append(measure_limits(threads))
    ours.close()
    peer.close()

    limits, (our_run, peer_run) = best_limits(limit_runs), turns[next(iter(CASES))][0]
    print(
        f"{threads} threads; ours {our_run['label']}, vLLM {peer_run['label']}; limits {limits}\n"
    )
    print("| Case | Ours | vLLM CPU | Ratio (range) | Share of limit | Error: ours, vLLM |")
    print("|---|---|---|---|---|---|")
    for name, pairs in turns.items():
        own, other = (statistics.median(pair[side]["seconds"] for pair in pairs) for side in (0, 1))
        ratios = [theirs["seconds"] / mine["seconds"] for mine, theirs in pairs]
        least, kind = limits.bound(CASES[name].kv_bytes, CASES[name].flops)
        print(
            f"| {name} | {own * 1e3:.2f} ms | {other * 1e3:.2f} ms "
            f"| {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}) "
            f"| {least / own:.0%} of {kind} "
            f"| {pairs[0][0]['error']:.4f}, {pairs[0][1]['error']:.4f} |"
        )


if __name__ == "__main__":
    main()

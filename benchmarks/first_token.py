"""Times `vllm serve` from its start to a first token, and checks `doctor`'s estimate of speed."""

import argparse
import json
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from benchmarks.engines.work import model_folder
from benchmarks.server import DIRECT, VLLM, running_server

_DECODED_TOKENS = {"135M": 256, "360M": 128, "1.7B": 48}  # a few seconds of each
_VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
_SPAWNED = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=Path, default=VLLM, help="the `vllm` command to measure")
    parser.add_argument("--baseline", type=Path, help="another one; by default the same, spawning")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("start", "estimate"))
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.only != "estimate":
        _compare_starts(arguments.vllm, arguments.baseline, arguments.rounds)
    if arguments.only != "start":
        _compare_estimates(arguments.vllm, arguments.rounds)


def _compare_starts(vllm: Path, baseline: Path | None, rounds: int) -> None:
    sides = [(vllm, {}), (baseline, {}) if baseline else (vllm, _SPAWNED)]
    # The first turn only fills the caches on disk.
    _, *turns = ([_start_seconds(*side) for side in sides] for _ in range(rounds + 1))
    own, other = (statistics.median(side) for side in zip(*turns, strict=True))
    print(f"Start to first token: {own:.1f} s against {other:.1f} s. Ratio: {_ratio(turns)}")


def _start_seconds(vllm: Path, variables: dict[str, str]) -> float:
    model, start = model_folder("360M"), time.perf_counter()
    with running_server(model, [], _VARIABLES | variables, vllm) as (port, _):
        _seconds_to_complete(port, 1)
        return time.perf_counter() - start


def _compare_estimates(vllm: Path, rounds: int) -> None:
    print("| Model | Estimated tokens/s | Served | Ratio (range) |\n|---|---|---|---|")
    for size, tokens in _DECODED_TOKENS.items():
        model = model_folder(size)
        with running_server(model, [], _VARIABLES, vllm) as (port, _):
            _seconds_to_complete(port, 8)
            turns = [
                (_estimated_speed(vllm, model), _served_speed(port, tokens)) for _ in range(rounds)
            ]
        estimated, served = (statistics.median(side) for side in zip(*turns, strict=True))
        print(f"| SmolLM2-{size} | {estimated:g} | {served:.1f} | {_ratio(turns)} |", flush=True)


def _estimated_speed(vllm: Path, model: Path) -> float:
    doctor = [str(vllm.with_name("backend-plugin")), "doctor", "--json", str(model)]
    report = json.loads(subprocess.run(doctor, capture_output=True, check=True).stdout)
    return report["speed"]["decode_tokens_per_second"]


def _served_speed(port: int, tokens: int) -> float:
    return tokens / (_seconds_to_complete(port, tokens + 1) - _seconds_to_complete(port, 1))


def _ratio(turns: Sequence[Sequence[float]]) -> str:
    ratios = [first / second for first, second in turns]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"


def _seconds_to_complete(port: int, tokens: int) -> float:
    body = {"prompt": "The sky is", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    start = time.perf_counter()
    with DIRECT.open(request, timeout=120) as answer:
        answer.read()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()

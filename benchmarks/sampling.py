"""Times the sampler on a batch of logits, with each kind of setting, against a greedy choice."""

import argparse
import random
import statistics
import time
from typing import Any

import torch

from backend_plugin.core.sampling import SamplingOps
from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.devices.reference.ops import ReferenceOps
from backend_plugin.runner.request import Request
from backend_plugin.runner.sampler import Row, Sampler
from backend_plugin.runner.sampling.logprobs import ScoreMode
from backend_plugin.runner.sampling.settings import SamplingSettings

_ROWS, _VOCABULARY, _PROMPT, _OUTPUT = 32, 151_936, 1000, 500
_TRUNCATED = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
# The settings, and the spread of the logits. At 4, a few dozen tokens hold most of the probability.
_CASES: dict[str, tuple[dict[str, Any], float]] = {
    "Greedy": ({"temperature": 0}, 4),
    "Temperature": ({"temperature": 0.7}, 4),
    "Top-k and top-p": (_TRUNCATED, 4),
    "Top-k, top-p and penalties": ({**_TRUNCATED, **_PENALTIES}, 4),
    "Top-p": ({"temperature": 0.7, "top_p": 0.9}, 4),
    "Top-p on flat logits": ({"top_p": 0.9}, 0.5),
}


def _milliseconds(ops: SamplingOps, rows: list[Row], logits: torch.Tensor) -> float:
    own = logits.clone()  # as the output head has just written them
    start = time.perf_counter()
    tokens = Sampler(ops, ScoreMode()).choose(own, rows)[0].tolist()
    elapsed = time.perf_counter() - start
    for row, token in zip(rows, tokens, strict=True):
        row.request.token_ids.append(token)
    return 1e3 * elapsed


def _rows(settings: dict[str, Any]) -> list[Row]:
    histories = (random.choices(range(_VOCABULARY), k=_PROMPT + _OUTPUT) for _ in range(_ROWS))
    return [
        Row(Request(str(seed), tokens, _PROMPT, SamplingSettings(seed, **settings), []))
        for seed, tokens in enumerate(histories)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--reference", action="store_true", help="time the ops in plain torch")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    device = CpuDevice()
    device.start(None)
    ops = ReferenceOps(device.torch_device) if arguments.reference else device.ops
    random.seed(torch.manual_seed(0).initial_seed())
    noise = torch.randn(_ROWS, _VOCABULARY)
    work = {
        name: (_rows(settings), (noise * spread).bfloat16().float())
        for name, (settings, spread) in _CASES.items()
    }
    _, *turns = [
        {name: _milliseconds(ops, *one) for name, one in work.items()}
        for _ in range(1 + arguments.rounds)
    ]
    print("| Setting | Time | Over greedy (range) |\n|---|---|---|")
    for name in _CASES:
        ratios = [turn[name] / turn["Greedy"] for turn in turns]
        print(
            f"| {name} | {statistics.median(turn[name] for turn in turns):.2f} ms "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f}) |"
        )


if __name__ == "__main__":
    main()

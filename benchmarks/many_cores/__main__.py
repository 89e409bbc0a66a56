"""Simulates published models on many ideal cores: each op's speed-up, and a table for sizing.

Every task really runs and is timed, one after another. The cores share nothing: memory bandwidth
and the cost of a barrier enter only the table for sizing, as the figures that you give.
"""

import argparse
import sys
from collections import defaultdict
from contextlib import closing
from typing import Any

from torch import Tensor

from backend_plugin.devices.cpu.replay.recorder import Call
from benchmarks.contender import Contender, serve
from benchmarks.many_cores.recorded_model import CHUNK, CONTEXT, HEAD_PARTS, RecordedModel
from benchmarks.many_cores.simulation import Simulator
from benchmarks.published_shapes import SHAPES

_CONTENDER = "contender"
_ROUNDS = {"prefill": 3, "decode": 15, "head": 15}
# On one core, an op below this takes about as long as a barrier on many would.
_TOO_SHORT_SECONDS = 30e-6


def _label(call: Call) -> str:
    name = call.op.overloadpacket.__name__
    out, x = call.args[:2]
    return f"{name} {x.shape[-1]} → {out.shape[-1]}" if "linear" in name else name


def _bytes_read(call: Call, model: dict[str, Any]) -> float:
    """What a decode reads from memory for this op: its weights, its KV cache or its state."""
    name, weights = _label(call), [one for one in call.args if isinstance(one, Tensor)]
    if name == "mix_experts":
        return sum(one[0].nbytes for one in weights[:2]) * model["num_experts_per_tok"]
    if "linear" in name:
        return weights[0].nbytes
    if name.endswith("attention"):
        return weights[0][0, :, 0].nbytes * CONTEXT
    return 2 * weights[-1][0].nbytes if name == "gated_delta_rule" else 0


class SimulatedModel:
    def __init__(self, name: str, quantization: str) -> None:
        self._model = RecordedModel(name, None if quantization == "none" else quantization)
        self._shape, self._passes, self._simulator = SHAPES[name], self._model.passes(), Simulator()

    def __call__(self, phase: str, cores: int) -> dict[str, dict[str, float]]:
        """For each kind of op: its number in the whole model, and the means of what it takes."""
        repeats = HEAD_PARTS if phase == "head" else self._model.repeats
        found = defaultdict[str, list[tuple[float, int, float]]](list)
        for call, timing in self._simulator.time_ops(self._passes[phase], cores, _ROUNDS[phase]):
            found[_label(call)].append(
                (timing.seconds, timing.loops, _bytes_read(call, self._shape))
            )
        means = {
            label: [sum(column) / len(calls) for column in zip(*calls, strict=True)]
            for label, calls in found.items()
        }
        return {
            label: dict(zip(("seconds", "loops", "bytes"), own, strict=True))
            | {"count": len(found[label]) * repeats}
            for label, own in means.items()
        }


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_cores", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--quantization", choices=["none", "int8", "int4"], default="int4")
    parser.add_argument("--cores", nargs="+", type=int, default=[96], help="the last is compared")
    parser.add_argument(
        "--gb-per-core", type=float, default=5, help="of memory bandwidth, a second"
    )
    parser.add_argument("--barrier-us", type=float, default=3, help="for each parallel loop")
    parser.add_argument("--python-ms", type=float, default=0.5, help="for each step")
    arguments = parser.parse_args()
    if not all(1 <= cores <= 1024 for cores in arguments.cores) or arguments.gb_per_core <= 0:
        parser.error("--cores must be from 1 to 1024, and --gb-per-core above 0")
    return arguments


def _step_seconds(ops: list[dict[str, float]], cores: int, arguments: argparse.Namespace) -> float:
    bandwidth, barrier = 1e9 * arguments.gb_per_core * cores, 1e-6 * arguments.barrier_us
    return 1e-3 * arguments.python_ms + sum(
        op["count"] * (max(op["seconds"], op["bytes"] / bandwidth) + op["loops"] * barrier)
        for op in ops
    )


def main() -> None:
    arguments = _parse()
    most, speed_ups, sizing = arguments.cores[-1], [], []
    for name in arguments.models:
        command = [sys.executable, "-m", __package__, _CONTENDER, name, arguments.quantization]
        with closing(Contender(command, {"VLLM_LOGGING_LEVEL": "WARNING"})) as model:
            runs = {
                (phase, cores): model.ask(phase=phase, cores=cores)
                for phase in _ROUNDS
                for cores in (1, *arguments.cores)
            }
        for phase in ("decode", "prefill"):
            one, many = runs[phase, 1], runs[phase, most]
            for label, op in one.items():
                before, after = op["seconds"], many[label]["seconds"]
                gain = f"{before / after:.0f}×" if before > _TOO_SHORT_SECONDS else "too short"
                times = f"{1e6 * before:,.1f} µs | {1e6 * after:,.1f} µs"
                speed_ups.append(f"| {name} | {phase} | `{label}` | {times} | {gain} |")
        for cores in arguments.cores:
            decode = [*runs["decode", cores].values(), *runs["head", cores].values()]
            prefill = [*runs["prefill", cores].values()]
            speeds = (
                tokens / _step_seconds(ops, cores, arguments)
                for tokens, ops in ((1, decode), (CHUNK, prefill))
            )
            sizing.append(f"| {name} | {cores} | {' | '.join(f'{one:,.0f}' for one in speeds)} |")
    print(f"| Model | Step | Op | 1 core | {most} simulated cores | Speed-up |\n{'|---' * 6}|")
    print(*speed_ups, sep="\n")
    print(f"\n| Model | Simulated cores | Decode, tok/s | Prefill, tok/s |\n{'|---' * 4}|")
    print(*sizing, sep="\n")


if __name__ == "__main__":
    if sys.argv[1:2] == [_CONTENDER]:
        serve(lambda: SimulatedModel(*sys.argv[2:]))
    else:
        main()

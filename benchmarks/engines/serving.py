"""`vllm serve` under `vllm bench serve`, against the same work in one process."""

import itertools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.engines.lab import Lab
from benchmarks.engines.report import Comparison
from benchmarks.engines.work import Work, model_folder
from benchmarks.server import VLLM, running_server

_WORK, _CLIENTS = Work(32, 256, 64), 16


def serving(lab: Lab) -> Iterator[Comparison]:
    model, seeds = model_folder("360M"), itertools.count()
    with lab.ours("360M") as engine, running_server(model, [], lab.our_variables) as (port, _):
        engine.warmed()
        served, direct = lab.in_turns(
            lambda: _load(model, port, next(seeds)),
            lambda: _WORK.speed(*engine.generate(_WORK, _CLIENTS)),
        )
    yield Comparison("`vllm serve`, 16 clients", "tok/s", served, "Ours, in process", direct, 0.9)


def _load(model: Path, port: int, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            "model": model,
            "host": "127.0.0.1",
            "port": port,
            "seed": seed,
            "dataset-name": "random",
            "random-input-len": _WORK.prompt,
            "random-output-len": _WORK.output,
            "num-prompts": _WORK.requests,
            "max-concurrency": _CLIENTS,
            "temperature": 0,
            "result-dir": folder,
            "result-filename": "result.json",
        }
        command = [VLLM, "bench", "serve", "--ignore-eos", "--save-result", "--disable-tqdm"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        result = json.loads(Path(folder, "result.json").read_text())
    if result["completed"] != _WORK.requests:
        raise SystemExit(f"the server answered {result['completed']} of {_WORK.requests} requests")
    return result["output_throughput"]

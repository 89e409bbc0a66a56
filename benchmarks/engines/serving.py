"""`vllm serve` under `vllm bench serve`, against the same work in one process."""

import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.engines.lab import Lab
from benchmarks.engines.report import Comparison
from benchmarks.engines.work import Work, model_folder

_WORK, _CLIENTS = Work(32, 256, 64), 16
_START_SECONDS = 600
_VLLM = Path(sys.executable).with_name("vllm")


def serving(lab: Lab) -> Iterator[Comparison]:
    model, seeds = model_folder("360M"), itertools.count()
    with lab.ours("360M") as engine, _server(model, lab) as port:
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
        command = [_VLLM, "bench", "serve", "--ignore-eos", "--save-result", "--disable-tqdm"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        result = json.loads(Path(folder, "result.json").read_text())
    if result["completed"] != _WORK.requests:
        raise SystemExit(f"the server answered {result['completed']} of {_WORK.requests} requests")
    return result["output_throughput"]


@contextmanager
def _server(model: Path, lab: Lab) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(_VLLM), "serve", str(model), "--host=127.0.0.1", f"--port={port}"]
    variables = {**os.environ, **lab.our_variables, "VLLM_LOGGING_LEVEL": "WARNING"}
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit("vllm serve did not start; see its log above")
                time.sleep(0.5)
            yield port
        finally:
            server.terminate()


def _answers(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
    except OSError:
        return False
    return True

"""Real `vllm serve` processes, on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import SystemRandom

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

BIN = Path(sys.executable).parent
_START_SECONDS = 300
# A server binds its port only seconds after it was chosen. These lie above Mooncake's and Ray's
# ports and below those that the kernel hands out, so nothing takes one meanwhile. Each test process
# starts at a place of its own.
_PORTS = iter(range(SystemRandom().randrange(20_000, 31_000), 32_768))


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


@dataclass
class Server:
    url: str
    log: Path
    pid: int | None = None

    def metric(self, name):
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
        values = [s.value for f in families for s in f.samples if s.name == f"vllm:{name}"]
        assert values, f"no metric {name}"
        return sum(values)


def engine_of(server):
    (engine,) = (x for x in psutil.Process(server.pid).children() if "EngineCor" in x.name())
    return engine


def start_method(server):
    """A fork has its parent's libraries at its parent's addresses."""

    def address(process):
        return next(x.addr for x in process.memory_maps(grouped=False) if "libtorch_cpu" in x.path)

    is_fork = address(engine_of(server)) == address(psutil.Process(server.pid))
    return "fork" if is_fork else "spawn"


def idle_warnings(log):
    """The warnings in a server's log, but for those that a user can act on."""
    actionable = ("Found ulimit", "Default vLLM sampling parameters", "using CUDA_HOME")
    warning = re.compile(r"\b(WARNING|ERROR|Traceback|Failed|\w+Warning)\b|^[WE]\d{4} ")
    # vLLM 0.33 and 0.34 draw these from torch before they load any plugin.
    too_early = re.compile(r"torch/_(opaque_base|library/opaque_object)\.py")
    lines = [
        x for x in log.read_text().splitlines() if warning.search(x) and not too_early.search(x)
    ]
    return [line for line in lines if not any(part in line for part in actionable)]


def wait_until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.2)


@contextmanager
def serve(model, *flags, log, variables=None, prefix=(), program=BIN / "vllm"):
    port = free_port()
    address = ["--host=127.0.0.1", f"--port={port}"]
    command = [*prefix, program, "serve", model, *address, *flags]
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            env={**os.environ, **(variables or {})},
            start_new_session=True,
        )
    server = Server(f"http://127.0.0.1:{port}", log, process.pid)

    def healthy():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{server.url}/health").is_success

    try:
        wait_until(healthy, _START_SECONDS, "the server")
        assert "Serving on the" in log.read_text(), "our platform is not the active one"
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

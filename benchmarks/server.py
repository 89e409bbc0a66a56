"""Runs `vllm serve` on loopback."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

VLLM = Path(sys.executable).with_name("vllm")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_START_SECONDS = 600


@contextmanager
def running_server(
    model: Path, flags: Sequence[str], variables: Mapping[str, str], vllm: Path = VLLM
) -> Iterator[tuple[int, int]]:
    """Yields its port and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(vllm), "serve", str(model), "--host=127.0.0.1", f"--port={port}", *flags]
    variables = {**os.environ, **variables, "VLLM_LOGGING_LEVEL": "WARNING"}
    with subprocess.Popen(command, env=variables, stdout=sys.stderr) as server:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit("vllm serve did not start; see its log above")
                time.sleep(0.05)
            yield port, server.pid
        finally:
            server.terminate()


def _answers(port: int) -> bool:
    try:
        DIRECT.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
    except OSError:
        return False
    return True

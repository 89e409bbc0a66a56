"""Runs several `vllm serve` on loopback, for as long as a program needs them."""

import os
import secrets
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import openai

from examples.split_serving import PROGRAMS, Processes, stop

_DEFAULT_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
}


@contextmanager
def local_servers(
    servers: Mapping[str, Sequence[str]], start_seconds: int
) -> Iterator[list[openai.OpenAI]]:
    """Takes each server's name and its arguments, and yields a client for each."""
    if not (vllm := PROGRAMS / "vllm").exists():
        sys.exit(f"{vllm} is missing. Install vllm-backend-plugin for this Python.")
    key = secrets.token_hex()
    variables = {**_DEFAULT_VARIABLES, **os.environ, "VLLM_API_KEY": key}
    processes: Processes = {}
    clients = {}
    try:
        for (name, arguments), port in zip(servers.items(), _ports(len(servers)), strict=True):
            command = ["serve", *arguments, "--host=127.0.0.1", f"--port={port}"]
            print(f"Starting the {name}: vllm {shlex.join(command)}", file=sys.stderr)
            processes[name] = subprocess.Popen(
                [vllm, *command, "--uvicorn-log-level=warning"],
                stdout=sys.stderr,
                env=variables,
                start_new_session=True,
            )
            # A proxy that the environment names must not get the texts.
            direct = openai.DefaultHttpxClient(trust_env=False)
            url = f"http://127.0.0.1:{port}/v1"
            clients[name] = openai.OpenAI(
                base_url=url, api_key=key, http_client=direct, max_retries=0
            )
        _wait(processes, clients, start_seconds)
        yield list(clients.values())
    finally:
        stop(processes)


def _ports(count: int) -> list[int]:
    """Free ones. They are all held at once, so that they differ."""
    with ExitStack() as stack:
        probes = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count))
        return [probe.getsockname()[1] for probe in probes]


def _wait(processes: Processes, clients: Mapping[str, openai.OpenAI], seconds: int) -> None:
    deadline = time.monotonic() + seconds
    for awaited, client in clients.items():
        while not _answers(client):
            for name, process in processes.items():
                if process.poll() is not None:
                    sys.exit(f"The {name} exited with status {process.returncode}.")
            if time.monotonic() > deadline:
                sys.exit(f"The {awaited} did not start in {seconds} s. Raise --start-timeout.")
            time.sleep(0.5)


def _answers(client: openai.OpenAI) -> bool:
    try:
        client.models.list(timeout=5)
    except openai.APIConnectionError:
        return False
    return True

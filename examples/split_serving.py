"""Disaggregated serving on one machine: a prefill instance, a decode instance and the proxy.

    python -m examples.split_serving [--model MODEL]

Each engine gets half of the cores. Ctrl-C stops all three, and so does the death of any one.
"""

import argparse
import http.client
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

PROGRAMS = Path(sys.executable).parent
STOP_SECONDS = 30
PORTS = {
    "--port": 8000,
    "--prefill-port": 8101,
    "--decode-port": 8102,
    "--prefill-kv-port": 8201,
    "--decode-kv-port": 8202,
}
WARNING = (
    "Warning: Mooncake listens on all interfaces without authentication, and so do the two "
    "engines' HTTP ports. Anyone who can reach them can use the model, and read and write its KV "
    "cache. Run this only on a network that you trust."
)

Processes = dict[str, subprocess.Popen[bytes]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="to serve")
    for flag, port in PORTS.items():
        parser.add_argument(flag, type=int, default=port, metavar="PORT", help="a free port")
    parser.add_argument("--start-timeout", type=int, default=900, help="seconds to become healthy")
    arguments = parser.parse_args()
    ports = {port for name, port in vars(arguments).items() if name.endswith("port")}
    if len(ports) < len(PORTS) or not all(0 < port < 65536 for port in ports):
        parser.error("the five ports must differ, and be from 1 to 65535")
    if arguments.start_timeout <= 0:
        parser.error("--start-timeout must be positive")
    return arguments


def commands(arguments: argparse.Namespace) -> dict[str, list[str]]:
    def engine(port: int, role: str, kv_port: int) -> list[str]:
        config = {"kv_connector": "MooncakeLayerwiseConnector", "kv_role": role, "kv_port": kv_port}
        flags = ["--port", str(port), "--kv-transfer-config"]
        return ["vllm", "serve", arguments.model, *flags, json.dumps(config, separators=(",", ":"))]

    return {
        "prefiller": engine(arguments.prefill_port, "kv_producer", arguments.prefill_kv_port),
        "decoder": engine(arguments.decode_port, "kv_consumer", arguments.decode_kv_port),
        "proxy": [
            *("backend-plugin", "proxy", "--host", "127.0.0.1", "--port", str(arguments.port)),
            *("--prefill", f"http://127.0.0.1:{arguments.prefill_port}"),
            *("--decode", f"http://127.0.0.1:{arguments.decode_port}"),
        ],
    }


def halves(
    cpus: Iterable[int], topology: Path = Path("/sys/devices/system/cpu")
) -> tuple[list[int], list[int]]:
    """Divides the CPUs between the two instances.

    A core's hyperthreads stay together, or a prefill would still slow the running streams.
    """
    by_core = defaultdict(list)
    for cpu in sorted(cpus):
        siblings = topology / f"cpu{cpu}/topology/thread_siblings_list"
        by_core[siblings.read_text() if siblings.exists() else str(cpu)].append(cpu)
    cores = list(by_core.values())
    if len(cores) == 1:
        cores = [[cpu] for cpu in cores[0]]
    middle = (len(cores) + 1) // 2
    first, second = (
        [cpu for core in half for cpu in core] for half in (cores[:middle], cores[middle:])
    )
    return first, second or first


def proxy_health(port: int) -> dict[str, object]:
    with (
        suppress(OSError, ValueError, http.client.HTTPException),
        closing(http.client.HTTPConnection("127.0.0.1", port, timeout=1)) as connection,
    ):
        connection.request("GET", "/health")
        return dict(json.load(connection.getresponse()))
    return {"status": "no answer"}


def curl_line(arguments: argparse.Namespace) -> str:
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = json.dumps({"model": arguments.model, "messages": messages, "max_tokens": 64})
    url = f"http://127.0.0.1:{arguments.port}/v1/chat/completions"
    return shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", body])


def supervise(processes: Processes, arguments: argparse.Namespace, signals: list[int]) -> None:
    """Returns on a signal, and exits on a failure."""
    deadline, ready = time.monotonic() + arguments.start_timeout, False
    while not signals:
        for name, process in processes.items():
            if process.poll() is not None:
                sys.exit(f"The {name} exited with status {process.returncode}.")
        if not ready:
            health = proxy_health(arguments.port)
            if ready := health.get("status") == "ok":
                print(f"\nReady. Try:\n\n{curl_line(arguments)}\n", flush=True)
            elif time.monotonic() > deadline:
                sys.exit(f"Not healthy after {arguments.start_timeout} s: {json.dumps(health)}")
        time.sleep(0.2)


def stop(processes: Processes) -> None:
    for process in processes.values():
        process.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    for process in processes.values():
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a server that died leaves its engine behind
        process.wait()


def main() -> None:
    arguments = parse_arguments()
    print(WARNING, file=sys.stderr)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    cpus = sorted(os.sched_getaffinity(0))
    shares = (*halves(cpus), cpus)
    processes: Processes = {}
    try:
        for (name, command), share in zip(commands(arguments).items(), shares, strict=True):
            print(f"The {name}, on CPUs {share}: {shlex.join(command)}", flush=True)
            if not (program := PROGRAMS / command[0]).exists():
                sys.exit(f"{program} is missing. Install vllm-backend-plugin for this Python.")
            processes[name] = subprocess.Popen(
                [program, *command[1:]],
                start_new_session=True,
                preexec_fn=partial(os.sched_setaffinity, 0, share),
            )
        supervise(processes, arguments, signals)
    finally:
        stop(processes)


if __name__ == "__main__":
    main()

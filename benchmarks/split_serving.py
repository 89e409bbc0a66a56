"""A long prompt on one engine and through the proxy: its first token, and a running stream's gaps.

Mooncake listens on all interfaces, so `make bench-split` runs this in a network of its own.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from examples.split_serving import PROGRAMS, halves, stop

_PATIENCE_SECONDS = 900
_STREAM_TOKENS = 4000
_WAIT_METRIC = "vllm:layerwise_wait_seconds"
_ports = itertools.count(8100)
_chance = random.Random(0)


class Server:
    def __init__(self, stack: ExitStack, cpus: Sequence[int], *command: str) -> None:
        port = next(_ports)
        self.url = f"http://127.0.0.1:{port}"
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [PROGRAMS / command[0], *command[1:], "--host=127.0.0.1", f"--port={port}"],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=partial(os.sched_setaffinity, 0, cpus),
        )
        stack.callback(stop, {self.url: self._process})

    def await_health(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health").is_success:
                    return
            time.sleep(0.5)
        self._log.seek(0)
        sys.exit(f"{self._log.read()}\nThe server at {self.url} did not start.")

    def token_times(self, prompt_tokens: int, max_tokens: int) -> Generator[float, None, None]:
        """Each prompt is new, so no cache has it."""
        prompt = [_chance.randrange(100, 10000) for _ in range(prompt_tokens)]
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        url = f"{self.url}/v1/completions"
        with httpx.stream("POST", url, json=body, timeout=_PATIENCE_SECONDS) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith('data: {"error"'):
                    sys.exit(line)
                if line.startswith("data: {"):
                    yield time.perf_counter()

    def time_to_first_token(self, prompt_tokens: int) -> float:
        start = time.perf_counter()
        return min(self.token_times(prompt_tokens, 1)) - start

    def waited(self, transfers: int) -> float:
        """A prefiller's total wait, once its metrics count that many transfers."""
        for _ in range(100):
            families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
            values = {one.name: one.value for family in families for one in family.samples}
            if values[f"{_WAIT_METRIC}_count"] == transfers:
                return values[f"{_WAIT_METRIC}_sum"]
            time.sleep(0.1)
        sys.exit(f"A prompt did not arrive by transfer from {self.url}.")


def worst_gap(server: Server, prompt_tokens: int, prompts: int) -> float:
    """Between two tokens of a stream, while that many long prompts arrive one after another."""
    with closing(server.token_times(16, _STREAM_TOKENS)) as stream, ThreadPoolExecutor(1) as pool:
        times = [next(stream)]
        arrivals = [pool.submit(server.time_to_first_token, prompt_tokens) for _ in range(prompts)]
        while not arrivals[-1].done():
            if (now := next(stream, None)) is None:
                sys.exit("The stream ended before the prompts did. Use fewer --prompt-tokens.")
            times.append(now)
        for arrival in arrivals:
            arrival.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def run(stack: ExitStack, model: str, prompt_tokens: int, rounds: int) -> None:
    cpus = sorted(os.sched_getaffinity(0))
    first, second = halves(cpus)

    def engine(share: Sequence[int], role: str = "", **extra: bool) -> Server:
        length = max(prompt_tokens, _STREAM_TOKENS) + 96
        flags = [f"--max-model-len={length}", "--max-num-seqs=2"]
        if role:
            transfer = {"kv_connector": "MooncakeLayerwiseConnector", "kv_role": role}
            details = {"kv_port": next(_ports), "kv_connector_extra_config": extra}
            flags += ["--kv-transfer-config", json.dumps(transfer | details)]
        return Server(stack, share, "vllm", "serve", model, *flags)

    half, whole, decoder = engine(first), engine(cpus), engine(second, "kv_consumer")
    prefillers = [engine(first, "kv_producer", layerwise=choice) for choice in (True, False)]
    for server in (half, whole, decoder, *prefillers):
        server.await_health()
    proxy = partial(Server, stack, second, "backend-plugin", "proxy", f"--decode={decoder.url}")
    proxies = [proxy(f"--prefill={one.url}") for one in prefillers]
    for server in (half, whole, *proxies):
        server.await_health()
        server.time_to_first_token(64)

    waits, firsts = [[one.waited(1) for one in prefillers]], []
    for done in range(rounds):
        firsts.append([one.time_to_first_token(prompt_tokens) for one in (half, *proxies)])
        waits.append([one.waited(done + 2) for one in prefillers])
    waits = [
        [b - a for a, b in zip(before, after, strict=True)]
        for before, after in itertools.pairwise(waits)
    ]
    gaps = [[worst_gap(one, prompt_tokens, 2) for one in (proxies[0], whole)]]

    print(f"{prompt_tokens} tokens; prefiller on CPUs {first}, decoder on {second}\n")
    print("| Measure | Split, layerwise | Compared with | That | Ratio (range) |")
    print("|---|---|---|---|---|")
    _row("Wait after prefill", "sending afterwards", waits)
    _row("First token", "one engine on the prefiller's CPUs", [[t[1], t[0]] for t in firsts])
    _row("Worst gap in a stream", "one engine on all CPUs", gaps)


def _row(measure: str, other: str, pairs: list[list[float]]) -> None:
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = [a / b for a, b in pairs]
    print(
        f"| {measure} | {ours * 1e3:.1f} ms | {other} | {theirs * 1e3:.1f} ms "
        f"| {statistics.median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f}) |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--download", action="store_true", help="only fetch the model")
    arguments = parser.parse_args()
    if arguments.prompt_tokens < 2 or arguments.rounds < 1:
        parser.error("--prompt-tokens must be at least 2, and --rounds at least 1")
    if not Path(model := arguments.model).is_dir():
        from huggingface_hub import snapshot_download

        model = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    if not arguments.download:
        with ExitStack() as stack:
            run(stack, model, arguments.prompt_tokens, arguments.rounds)


if __name__ == "__main__":
    main()

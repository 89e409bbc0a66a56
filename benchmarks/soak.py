"""Follows the resident memory of `vllm serve` under mixed requests, with ngram drafts.

A KV cache's pages become resident as they are first used, so a large one would look like a leak
until it is full. This one is small, and fills in the first minute.
"""

import argparse
import asyncio
import itertools
import json
import random
import time
from typing import Any

import httpx
import psutil

from benchmarks.engines.work import model_folder
from benchmarks.server import running_server

_CLIENTS = 12
_DRAFTING = {"method": "ngram", "num_speculative_tokens": 4}
_FLAGS = [
    "--max-model-len=1024",
    f"--kv-cache-memory-bytes={64 * 2**20}",
    f"--speculative-config={json.dumps(_DRAFTING)}",
]
_KINDS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
    {"temperature": 0, "logprobs": 5},
    {"temperature": 1, "n": 2, "top_k": 40},
    {"temperature": 0, "prompt_logprobs": 1},
    {"temperature": 0, "structured_outputs": {"regex": "[a-z ]{5,80}"}},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10, help="after two of warm-up")
    minutes = parser.parse_args().minutes
    with running_server(model_folder("135M"), _FLAGS, {}) as (port, pid):
        asyncio.run(_soak(port, psutil.Process(pid), 2 + minutes))


async def _soak(port: int, server: psutil.Process, minutes: int) -> None:
    engine = max(server.children(), key=lambda child: child.memory_info().rss)
    start, sent = time.monotonic(), itertools.count()
    base = f"http://127.0.0.1:{port}"
    async with (
        httpx.AsyncClient(base_url=base, timeout=300, trust_env=False) as client,
        asyncio.TaskGroup() as clients,
    ):
        finished: list[int] = []

        async def keep_asking() -> None:
            while time.monotonic() < start + 60 * minutes:
                await _ask(client, number := next(sent))
                finished.append(number)

        for _ in range(_CLIENTS):
            clients.create_task(keep_asking())
        print("| Minute | Requests | Engine, MiB | API server, MiB |\n|---|---|---|---|")
        for minute in range(minutes + 1):
            await asyncio.sleep(start + 60 * minute - time.monotonic())
            sizes = (f"{one.memory_info().rss / 2**20:.0f}" for one in (engine, server))
            print(f"| {minute} | {len(finished)} | {' | '.join(sizes)} |", flush=True)


async def _ask(client: httpx.AsyncClient, number: int) -> None:
    """A phrase that repeats, so that drafts are found. Some clients stream, and leave early."""
    numbers = random.Random(number)
    phrase = numbers.choices(range(1000, 40000), k=numbers.randint(3, 30))
    kind = numbers.choice(_KINDS)
    leaves = "prompt_logprobs" not in kind and numbers.random() < 0.2
    body = {"prompt": phrase * numbers.randint(1, 8), "max_tokens": numbers.randint(4, 64), **kind}
    async with client.stream("POST", "/v1/completions", json={**body, "stream": leaves}) as reply:
        reply.raise_for_status()
        async for _ in reply.aiter_bytes():
            if leaves:
                break


if __name__ == "__main__":
    main()

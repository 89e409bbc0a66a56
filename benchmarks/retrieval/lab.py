"""Starts the contenders, and lets them take turns."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backend_plugin.system.machine import Machine
from benchmarks.contender import Contender, StoppedContender, vllm_cpu_variables

OURS = "ours"
# A peer's name here is also that of its environment.
TITLES = {
    OURS: "Ours",
    "sentence-transformers": "sentence-transformers",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "vllm-cpu": "vLLM CPU",
    "faster-whisper": "faster-whisper",
}
# The models are downloaded beforehand, and no library may report its use.
_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
_PACKAGE = "benchmarks.retrieval.contenders"


@dataclass(frozen=True)
class Lab:
    peers: Path  # holds an environment named peer-NAME for each
    models: Path  # keeps the checkpoints that the benchmark converts
    contenders: Sequence[str]
    threads: int
    rounds: int
    our_settings: Mapping[str, Any]

    def program(self, peer: str, name: str = "python") -> Path:
        path = self.peers / f"peer-{peer}" / "bin" / name
        if not path.exists():
            raise SystemExit(f"{path} is missing. `make bench-retrieval` installs the peers.")
        return path

    def ours(self, module: str, model: Path, **settings: Any) -> Contender:
        variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        if self.threads != Machine().default_threads():
            variables["OMP_NUM_THREADS"] = str(self.threads)
        settings = {**settings, **self.our_settings}
        return _start(Path(sys.executable), module, [model, json.dumps(settings)], variables)

    def vllm(self, module: str, model: Path, **settings: Any) -> Contender:
        python = self.program("vllm-cpu")
        # It warns of every weight that it converts to bfloat16.
        variables = {**vllm_cpu_variables(python, self.threads), "VLLM_LOGGING_LEVEL": "ERROR"}
        # Without a size for the cache, which an encoder never uses, 92% of all memory must be free.
        settings = {"kv_cache_memory_bytes": 2**30, **settings}
        return _start(python, module, [model, json.dumps(settings)], variables)

    def library(self, peer: str, *arguments: str | Path) -> Contender:
        module = f"{peer.replace('-', '_')}_peer"
        # numpy only pools, and its own threads would spin on the library's cores.
        variables = {"OPENBLAS_NUM_THREADS": "1"}
        return _start(self.program(peer), module, [str(self.threads), *arguments], variables)

    @contextmanager
    def started(
        self, starters: Mapping[str, Callable[[], Contender]]
    ) -> Iterator[dict[str, Contender]]:
        """Those of them that the command line chose."""
        with ExitStack() as stack:
            yield {
                name: stack.enter_context(closing(start()))
                for name, start in starters.items()
                if name in self.contenders
            }

    def in_turns(self, measures: Mapping[str, Callable[[], Any]]) -> dict[str, list[Any]]:
        """Each one's figure in every round. The order alternates, so that it favours none."""
        figures: dict[str, list[Any]] = {name: [] for name in measures}
        for number in range(self.rounds):
            for name in list(measures)[:: -1 if number % 2 else 1]:
                figures[name].append(measures[name]())
        return figures


def _start(
    python: Path, module: str, arguments: Sequence[str | Path], variables: Mapping[str, str]
) -> Contender:
    command: list[str | Path] = [python, "-m", f"{_PACKAGE}.{module}", *arguments]
    return StoppedContender(command, {**_QUIET, **variables})

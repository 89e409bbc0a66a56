"""Starts the engines, and lets them take turns."""

import itertools
import json
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from backend_plugin.system.machine import Machine
from benchmarks.contender import Contender, vllm_cpu_variables
from benchmarks.engines.llama_cpp import LlamaCpp, convert_to_gguf, quantize_gguf
from benchmarks.engines.work import Work, kept, model_folder
from benchmarks.limits import Limits, measure_limits

# Its default is most of the machine's memory, which it touches at the start.
_PEER_CACHE_BYTES = 2**30
_seeds = itertools.count(1)
Figure = TypeVar("Figure")


class Engine(AbstractContextManager["Engine"]):
    """Ours or a peer, in a process of its own."""

    def __init__(self, process: Contender) -> None:
        self._process = process
        self.generate(Work(1, 16, 1))

    def __exit__(self, *_: object) -> None:
        self._process.close()

    def ask(self, action: str, **arguments: Any) -> Any:
        return self._process.ask(action=action, **arguments)

    def generate(self, work: Work, clients: int | None = None) -> tuple[float, float]:
        """Seconds to the first token and to the last."""
        # A prompt whose time is left out may as well come from the prefix cache.
        seed = -work.prompt if work.is_decode else next(_seeds) + 2**20
        seconds = self.ask("generate", **vars(work), seed=seed, clients=clients)
        return seconds["first"], seconds["last"]

    def speed(self, work: Work) -> float:
        return work.speed(*self.generate(work))

    def warmed(self) -> "Engine":
        """Past the first steps of each kind, in which engines compile or record."""
        self.generate(Work(1, 16, 16))
        self.generate(Work(16, 16, 8))
        return self

    def perplexity(self, text: Path, chunks: int, size: int) -> float:
        return math.exp(self.ask("mean_surprise", text=str(text), chunks=chunks, size=size))


def vllm_engine(
    python: Path, variables: Mapping[str, str], model: Path, settings: dict[str, Any]
) -> Engine:
    module = "benchmarks.engines.vllm_contender"
    variables = {**variables, "VLLM_LOGGING_LEVEL": "WARNING"}
    return Engine(Contender([python, "-m", module, model, json.dumps(settings)], variables))


@dataclass
class Lab:
    vllm_cpu: Path  # a Python that has it
    llama_cpp: Path
    peers: Path  # holds an environment named peer-NAME for each of the others
    models: Path  # keeps the checkpoints that the benchmarks write
    threads: int
    rounds: int
    text: Path | None
    questions: Path | None
    limits: list[Limits] = field(default_factory=list)

    @property
    def our_variables(self) -> dict[str, str]:
        is_default = self.threads == Machine().default_threads()
        return {} if is_default else {"OMP_NUM_THREADS": str(self.threads)}

    def ours(self, model: str | Path, isa: str = "", **settings: Any) -> Engine:
        """`model` is a size of SmolLM2, or a checkpoint."""
        in_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "BACKEND_PLUGIN_ISA": isa}
        variables = {**self.our_variables, **in_process}
        path = model if isinstance(model, Path) else model_folder(model)
        return vllm_engine(Path(sys.executable), variables, path, settings)

    def vllm(self, model: Path, **settings: Any) -> Engine:
        variables = vllm_cpu_variables(self.vllm_cpu, self.threads)
        settings = {"kv_cache_memory_bytes": _PEER_CACHE_BYTES, **settings}
        return vllm_engine(self.vllm_cpu, variables, model, settings)

    def llama(self, size: str, kind: str = "BF16") -> LlamaCpp:
        return self.llama_on(self.gguf(size, kind))

    def llama_on(self, file: Path) -> LlamaCpp:
        return LlamaCpp(self.llama_cpp, self.threads, file)

    def gguf(self, size: str, kind: str) -> Path:
        """SmolLM2, as llama.cpp's own tools write it."""
        write = partial(convert_to_gguf, self.llama_cpp, model_folder(size))
        if kind != "BF16":
            write = partial(quantize_gguf, self.llama_cpp, self.gguf(size, "BF16"), kind)
        return self.kept(f"{size}-{kind}.gguf", write)

    def kept(self, name: str, write: Callable[[Path], None]) -> Path:
        return kept(self.models / name, write)

    def measure_limits(self) -> Limits:
        self.limits.append(measure_limits(self.threads))
        return self.limits[-1]

    def in_turns(self, *measures: Callable[[], Figure], times: int = 1) -> list[list[Figure]]:
        """Each one's figure in every round. Short work takes several `times` as many rounds."""
        rounds = [[measure() for measure in measures] for _ in range(self.rounds * times)]
        return [list(figures) for figures in zip(*rounds, strict=True)]

    def speeds(self, work: Work, *engines: Engine | LlamaCpp) -> list[list[float]]:
        """Each one's tokens per second in every round."""
        return self.in_turns(*(partial(each.speed, work) for each in engines), times=work.repeats)

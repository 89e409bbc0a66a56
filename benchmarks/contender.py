"""A contender is a process of its own that takes a measurement when asked, so that all of them
stay warm and take turns. It reads one JSON request per line, and answers in kind."""

import ctypes.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[1]
_SPIN_DOWN_SECONDS = 0.3  # for the last contender's threads to stop spinning


class Contender:
    def __init__(self, command: Sequence[str | Path], variables: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=_ROOT,
            env={**os.environ, "VLLM_NO_USAGE_STATS": "1", **variables},
        )

    def ask(self, **request: Any) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        time.sleep(_SPIN_DOWN_SECONDS)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError(f"{self._process.args!r} ended without an answer; see its log above")
        return json.loads(answer)

    def close(self) -> None:
        self._process.communicate()


class StoppedContender(Contender):
    """It is stopped between its turns, because some libraries' idle threads spin for long."""

    def ask(self, **request: Any) -> Any:
        self._process.send_signal(signal.SIGCONT)
        answer = super().ask(**request)
        self._process.send_signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        super().close()


def serve(create: Callable[[], Callable[..., Any]]) -> None:
    """The contender's side: pass each request to the function that `create` returns."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries log to standard output
    measure = create()
    for line in sys.stdin:
        print(json.dumps(measure(**json.loads(line))), file=answers, flush=True)


def vllm_cpu_variables(python: Path, threads: int) -> dict[str, str]:
    """The settings with which vLLM's CPU build is fastest."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    if tcmalloc is None:
        raise SystemExit("vLLM's CPU build needs tcmalloc: install libtcmalloc-minimal4.")
    intel_openmp = map(str, python.parents[1].glob("lib/libiomp5.so"))
    return {
        "LD_PRELOAD": ":".join([tcmalloc, *intel_openmp]),
        "OMP_NUM_THREADS": str(threads),
        "KMP_BLOCKTIME": "5",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads])),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_PLUGINS": "",
        # In a shared cache, two releases of vLLM would each discard the other's entries.
        "VLLM_CACHE_ROOT": str(python.parents[1] / "cache"),
    }

"""llama.cpp, through its own benchmark programs. They neither sample nor detokenize."""

import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.engines.work import Work


class LlamaCpp:
    def __init__(self, folder: Path, threads: int, model: Path) -> None:
        """`folder` has the source and the build."""
        self._folder, self._threads, self._model = folder, str(threads), model

    def speed(self, work: Work) -> float:
        assert work.requests == 1
        if work.is_decode:
            sizes = ["-d", work.prompt, "-p", 0, "-n", work.output]
        else:
            sizes = ["-p", work.prompt, "-n", 0, "--no-warmup"]  # which would be the whole prompt
        return json.loads(self._run("llama-bench", *sizes, "-r", 1, "-o", "jsonl").stdout)["avg_ts"]

    def perplexity(self, text: Path, chunks: int, size: int) -> float:
        report = self._run("llama-perplexity", "-f", text, "--chunks", chunks, "-c", size)
        return float(re.findall(r"PPL = ([\d.]+)", report.stdout + report.stderr)[-1])

    def _run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        settings = ["-m", self._model, "-t", self._threads, "-fa", "on"]
        return _call(self._folder / "build/bin" / program, *settings, *arguments)


def convert_to_gguf(folder: Path, checkpoint: Path, target: Path) -> None:
    script = folder / "source/convert_hf_to_gguf.py"
    _call(sys.executable, script, checkpoint, "--outtype", "bf16", "--outfile", target)


def quantize_gguf(folder: Path, source: Path, kind: str, target: Path) -> None:
    _call(folder / "build/bin/llama-quantize", source, target, kind)


def _call(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done

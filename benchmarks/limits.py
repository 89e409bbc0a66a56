"""Measures what this machine can read and multiply, to set beside a benchmark's figures."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float

    def bound(self, read_bytes: float, flops: float) -> tuple[float, str]:
        """The least time that the work could take, and which limit sets it."""
        return max(
            (read_bytes / self.bytes_per_second, "bandwidth"),
            (flops / self.flops_per_second, "compute"),
        )

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:.1f} GB/s, {self.flops_per_second / 1e9:.0f} GFLOP/s"


def measure_limits(threads: int) -> Limits:
    output = subprocess.check_output([Path(_build().name, "limits"), str(threads)], text=True)
    return Limits(*(float(figure) * 1e9 for figure in output.split()))


def best_limits(runs: list[Limits]) -> Limits:
    return Limits(
        max(run.bytes_per_second for run in runs), max(run.flops_per_second for run in runs)
    )


@cache
def _build() -> "tempfile.TemporaryDirectory[str]":
    directory = tempfile.TemporaryDirectory()
    flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    source, program = Path(__file__).with_suffix(".cpp"), Path(directory.name, "limits")
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    return directory

"""Times one implementation of the model ops. `model_ops.py` runs this, once per contender."""

import itertools
import sys
from collections.abc import Callable
from functools import partial

import torch

from backend_plugin.devices.reference.ops import ReferenceOps
from benchmarks import model_ops_ours
from benchmarks.comparison import Measurement, median_seconds
from benchmarks.contender import serve
from benchmarks.model_ops_cases import CASES, Case
from benchmarks.model_ops_ours import Call

_SECONDS_PER_TURN = 0.2


class Timer:
    """Keeps a case's setup for its later turns."""

    def __init__(self, set_up: Callable[[Case], Call], label: str) -> None:
        self._set_up, self._label = set_up, label
        self._current: dict[str, tuple[Call, float]] = {}
        self._calls = itertools.count(1)

    @torch.inference_mode()
    def __call__(self, case_name: str) -> Measurement:
        if case_name not in self._current:
            self._current.clear()
            self._current[case_name] = self._check(CASES[case_name])
        call, error = self._current[case_name]
        seconds = median_seconds(lambda _: call(next(self._calls)), _SECONDS_PER_TURN, 1)
        return {"seconds": seconds, "error": error, "label": self._label}

    def _check(self, case: Case) -> tuple[Call, float]:
        reference = ReferenceOps(torch.device("cpu"))
        exact = model_ops_ours.set_up(case.start_in_float32(), reference)(0).flatten()
        call = self._set_up(case)
        return call, float((call(0).flatten()[: len(exact)] - exact).norm() / exact.norm())


def ours() -> Timer:
    from backend_plugin.devices.cpu.device import CpuDevice

    device = CpuDevice()
    device.start(threads=None)
    device.finish_loading()
    label = str(device.describe()["instruction_set"])
    return Timer(partial(model_ops_ours.set_up, ops=device.ops), label)


def vllm() -> Timer:
    from benchmarks import model_ops_vllm

    return Timer(model_ops_vllm.set_up, torch.backends.cpu.get_cpu_capability().lower())


if __name__ == "__main__":
    serve(ours if sys.argv[1] == "ours" else vllm)

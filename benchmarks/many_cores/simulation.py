"""Times each op of a recorded forward pass, on any number of ideal cores."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.devices.cpu.extension import LIBRARY_PATH, Extension, load_extension
from backend_plugin.devices.cpu.replay.encoding import EncodedCalls
from backend_plugin.devices.cpu.replay.recorder import OUR_NAMESPACE, Call, Recording
from backend_plugin.devices.cpu.replay.workspace import count_at, lay_out

_LARGER_THAN_ANY_CACHE = 256 * 2**20


@dataclass(frozen=True)
class Timing:
    seconds: float
    loops: int  # parallel ones, each of which would also cost a barrier


@dataclass(frozen=True)
class RecordedPass:
    recording: Recording
    tokens: int
    inputs: Sequence[Tensor]
    metadata: Sequence[Tensor]


class Simulator(Extension):
    """An extension whose replay functions append to `timings`."""

    def __init__(self) -> None:
        self.op_numbers, self.timings = load_extension().op_numbers, list[Timing]()
        self._ops = ctypes.CDLL(str(LIBRARY_PATH))
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_name("scheduler.cpp"), Path(folder, "scheduler.so")
            flags = ["-std=c++17", "-O2", "-shared", "-fPIC"]
            subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", built], check=True)
            self._scheduler = ctypes.CDLL(str(built))
        self._scheduler.simulate.restype = ctypes.c_double
        self._sweep = np.ones(_LARGER_THAN_ANY_CACHE // 8, np.int64)

    def replay_function(self, words: NDArray[np.int64]) -> Callable[[], None]:
        address, count = words.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(len(words))

        def simulate() -> None:
            loops, replay = ctypes.c_int(), self._ops.backend_plugin_replay
            seconds = self._scheduler.simulate(replay, address, count, ctypes.byref(loops))
            assert seconds >= 0, "a recorded op has failed"
            self.timings.append(Timing(seconds, loops.value))

        return simulate

    def time_ops(self, one: RecordedPass, cores: int, rounds: int) -> list[tuple[Call, Timing]]:
        """The weights and the KV cache start each round in memory, and not in a cache."""
        calls, layout = one.recording.calls, lay_out(one.recording)
        assert all(call.op.namespace == OUR_NAMESPACE for call in calls), "torch's ops are serial"
        encoded = EncodedCalls([[call] for call in calls], layout, one.metadata, self)
        memory = torch.zeros(count_at(layout.size, one.tokens), dtype=torch.int8)
        encoded.bind(one.tokens, memory, one.metadata)
        threads, self.timings = torch.get_num_threads(), []
        self._scheduler.forget_rounds()
        for _ in range(rounds):
            for view, given in zip(one.recording.inputs, one.inputs, strict=True):
                start = count_at(layout.offsets[view.buffer], one.tokens)
                memory[start : start + given.nbytes] = given.ravel().view(torch.int8)
            self._sweep.sum()
            torch.set_num_threads(cores)
            self._ops.backend_plugin_use_scheduler(self._scheduler.schedule)
            for function in encoded.functions:
                function()
            self._ops.backend_plugin_use_scheduler(None)
            torch.set_num_threads(threads)
        return list(zip(calls, self.timings[-len(calls) :], strict=True))

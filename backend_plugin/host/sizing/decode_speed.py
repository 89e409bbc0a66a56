"""For `doctor`: estimates how fast one stream decodes on a CPU.

A decode step reads every weight that its token uses, and that takes most of its time. So the
estimate rests on how fast the device's own kernel reads weights from this machine's memory.
"""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch

from backend_plugin.core.device import Device
from backend_plugin.core.ops import Ops

_MATRIX = (2048, 2048)
# More than a last-level cache holds. A smaller model is timed at its own size, as it may fit there.
_MOST_TIMED_BYTES = 2**30
_SECONDS, _LEAST_PASSES, _MOST_PASSES = 0.5, 5, 100
# The time that is not spent on weights: scheduling, sampling and the reply, and each layer's small
# ops. More cores do not shorten it.
_SECONDS_PER_STEP, _SECONDS_PER_LAYER = 0.5e-3, 20e-6


@dataclass(frozen=True)
class DecodeSpeed:
    bytes_per_second: float
    tokens_per_second: float


def estimate_decode_speed(
    device: Device, threads: int, read_bytes: int, layers: int, dtype: torch.dtype, bits: int | None
) -> DecodeSpeed:
    """`read_bytes` are the weights that one token uses, and `bits` their width if quantized."""
    timed_bytes = min(read_bytes, _MOST_TIMED_BYTES, device.memory().free // 4)
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        rate = _reading_rate(device.ops, timed_bytes, dtype, bits)
    finally:
        torch.set_num_threads(previous)
    seconds = read_bytes / rate + _SECONDS_PER_STEP + layers * _SECONDS_PER_LAYER
    return DecodeSpeed(rate, 1 / seconds)


@torch.inference_mode()
def _reading_rate(ops: Ops, size: int, dtype: torch.dtype, bits: int | None) -> float:
    weight = torch.randn(_MATRIX, generator=torch.Generator().manual_seed(0)).to(dtype)
    rounded = ops.quantize(weight, bits) if bits else None
    # Rounded weights also have a byte of scale for each 32 inputs.
    each = weight.numel() * (bits / 8 + 1 / 32) if bits else weight.nbytes

    def prepare() -> Any:
        if rounded is None:
            return ops.prepare_linear(weight.clone(), None)
        return ops.prepare_integer_linear(rounded, None)

    matrices = [prepare() for _ in range(max(1, int(size / each)))]
    token, passes = weight[:1].clone(), list[float]()
    while len(passes) < (_MOST_PASSES if sum(passes) < _SECONDS else _LEAST_PASSES):
        start = time.perf_counter()
        for matrix in matrices:
            ops.linear(token, matrix)
        passes.append(time.perf_counter() - start)
    return len(matrices) * each / statistics.median(passes)

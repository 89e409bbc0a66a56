"""For `doctor`: estimates how fast one stream decodes on a CPU.

A decode step reads every weight that its token uses, and that takes most of its time. So the
estimate rests on how fast the device's own kernel reads weights from this machine's memory.
"""

import time
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import ModelConfig

from backend_plugin.core.device import Device
from backend_plugin.core.integers import GROUP_MULTIPLE
from backend_plugin.core.ops import Ops
from backend_plugin.host.model.weight_usage import TokenReads
from backend_plugin.host.sizing.workload import Workload

# More than a last-level cache holds. A smaller model is timed at its own size, as it may fit there.
_MOST_TIMED_BYTES = 2**30
_MOST_WEIGHTS_IN_A_MATRIX = 2**24
# A shared machine's bandwidth changes from second to second. A tiny model stops sooner.
_SECONDS, _MOST_PASSES = 3.0, 400
# The time that is not spent on weights: scheduling, sampling and the reply, and each layer's small
# ops. More cores do not shorten it.
_SECONDS_PER_STEP, _SECONDS_PER_LAYER = 1e-3, 20e-6


@dataclass(frozen=True)
class DecodeSpeed:
    bytes_per_second: float
    tokens_per_second: float


def estimate_decode_speed(
    device: Device, threads: int, model: ModelConfig, reads: TokenReads
) -> DecodeSpeed:
    workload = Workload.of(model)
    # Small matrices are read more slowly than large ones, so time the model's average one.
    inputs = -(-model.get_hidden_size() // GROUP_MULTIPLE) * GROUP_MULTIPLE
    weights = min(workload.weights_per_op(), _MOST_WEIGHTS_IN_A_MATRIX)
    shape = (max(1, int(weights / inputs)), inputs)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    timed_bytes = min(reads.size, _MOST_TIMED_BYTES, device.memory().free // 4)
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        rate = _reading_rate(device.ops, weight, reads.bits, timed_bytes)
    finally:
        torch.set_num_threads(previous)
    seconds = reads.size / rate + _SECONDS_PER_STEP + workload.layers * _SECONDS_PER_LAYER
    return DecodeSpeed(rate, 1 / seconds)


@torch.inference_mode()
def _reading_rate(ops: Ops, weight: torch.Tensor, bits: int | None, size: int) -> float:
    """Bytes a second, on as many copies of `weight` as make up `size`."""
    rounded = ops.quantize(weight, bits) if bits else None
    # Rounded weights also have a byte of scale for each group of inputs.
    each = weight.numel() * (bits / 8 + 1 / GROUP_MULTIPLE) if bits else weight.nbytes

    def prepare() -> Any:
        if rounded is None:
            return ops.prepare_linear(weight.clone(), None)
        return ops.prepare_integer_linear(rounded, None)

    matrices = [prepare() for _ in range(max(1, int(size / each)))]
    token, passes, start = weight[:1].clone(), 0, time.perf_counter()
    while passes < _MOST_PASSES and time.perf_counter() - start < _SECONDS:
        for matrix in matrices:
            ops.linear(token, matrix)
        passes += 1
    return passes * len(matrices) * each / (time.perf_counter() - start)

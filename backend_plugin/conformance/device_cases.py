"""What a device does besides its ops."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from backend_plugin.conformance.case import (
    Case,
    Measurement,
    Results,
    against_reference,
    require_form,
)
from backend_plugin.conformance.rig import Rig

_CACHE_BYTES = 2**16


def device_cases() -> Iterator[Case]:
    yield Case("allocate_cache", "zeros, also when memory is reused", _allocate_twice)
    yield against_reference("fence", "another thread reads the result", _read_after_fence)
    yield against_reference("download", "of what was uploaded, after a fence", _round_trip)


def _round_trip(rig: Rig) -> Results:
    copy = rig.ops.download(rig.ops.upload(np.arange(100, dtype=np.float32)) + 1)
    rig.device.fence()()
    return {"the copy": copy.clone()}


def _allocate_twice(rig: Rig) -> Measurement:
    rig.device.allocate_cache(_CACHE_BYTES).fill_(1)
    memory = rig.device.allocate_cache(_CACHE_BYTES)
    require_form("the cache", memory, [_CACHE_BYTES], torch.int8)
    dirty = int(memory.cpu().count_nonzero())
    return Measurement(dirty, 0, f"{dirty} bytes are not zero")


def _read_after_fence(rig: Rig) -> Results:
    total = rig.random(256, 256) + rig.random(256, 256)
    wait = rig.device.fence()

    def read() -> torch.Tensor:
        wait()
        return total.cpu()

    with ThreadPoolExecutor(1) as thread:
        return {"the result": thread.submit(read).result()}

"""Puts CPU kernels and a pretend runtime where the chip would be. torch_npu itself is real."""

import inspect
import threading
import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.npu.kernels import Kernels

OPS = [name for name in vars(Kernels) if "npu_" in name]


class Runtime:
    """The calls of `torch.npu` that need a chip."""

    def __init__(self, kernels, chips=2, total=4 * 2**30):
        self.kernels, self.chips, self.total = kernels, chips, total
        self.outside_torch = 0  # bytes, as HCCL's buffers take
        self.log, self._thread, self._meter = [], threading.local(), None

    def device_count(self):
        return self.chips

    def get_device_name(self, device=None):
        return self.kernels.chip

    def set_device(self, index):
        assert 0 <= index < self.chips
        self._thread.chip = index

    def current_device(self):
        return getattr(self._thread, "chip", 0)

    def mem_get_info(self, device=None):
        return self.total - self.outside_torch, self.total

    def memory_reserved(self, device=None):
        return 0

    memory_allocated = memory_reserved

    def empty_cache(self):
        pass

    def reset_peak_memory_stats(self, device=None):
        self._meter = Meter()
        self._meter.__enter__()

    def synchronize(self, device=None):
        self.stop_meter()

    def stop_meter(self):
        if self._meter:
            self._meter.__exit__(None, None, None)
            self.peak, self._meter = self._meter.peak, None

    def max_memory_allocated(self, device=None):
        return self.peak

    def Event(self):
        event = mock.create_autospec(REAL_EVENT, instance=True)
        event.record.side_effect = lambda: self.log.append(("record", self.current_device()))
        event.synchronize.side_effect = lambda: self.log.append(("wait", self.current_device()))
        return event


REAL_EVENT = torch.npu.Event
RUNTIME_CALLS = [name for name in vars(Runtime) if name[0] != "_" and name != "stop_meter"]


class Meter(TorchDispatchMode):
    """Counts the bytes of new tensors while they live, as the chip's allocator would."""

    held = peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for schema, tensor in zip(op._schema.returns, tree_leaves(result), strict=False):
            if schema.alias_info is None and isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self.held += storage.nbytes()
                self.peak = max(self.peak, self.held)
                weakref.finalize(storage, self._free, storage.nbytes())
        return result

    def _free(self, size):
        self.held -= size


def _checked_against(real, stand_in):
    """The vendor's own signature has to accept each call."""

    def call(*args, **kwargs):
        if inspect.isfunction(real):
            inspect.signature(real).bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    return call


def _kernel(kernels, name):
    def run(*args, **kwargs):
        if name in kernels.absent:
            raise (OSError if name[0] == "_" else RuntimeError)(f"{name} is not in this CANN")
        kernels.calls[name] += 1
        return getattr(kernels, name)(*args, **kwargs)

    return run


@contextmanager
def pretend_chip(**stack):
    """Yields the `Runtime`. `stack` has fields of `Kernels`."""
    runtime = Runtime(Kernels(**stack))
    with ExitStack() as undo:
        npu, atb = (
            undo.enter_context(torch.library._scoped_library(name, "IMPL"))
            for name in ("npu", "atb")
        )
        for name in OPS:
            (atb if name[0] == "_" else npu).impl(name, _kernel(runtime.kernels, name), "CPU")
        for name in RUNTIME_CALLS:
            checked = _checked_against(getattr(torch_npu.npu, name), getattr(runtime, name))
            undo.enter_context(mock.patch.object(torch_npu.npu, name, checked))
        undo.enter_context(mock.patch.object(torch.version, "cann", runtime.kernels.cann))
        undo.callback(runtime.stop_meter)
        yield runtime

"""The Python half of runtime.c: counters, captured graphs and copies that have yet to arrive."""

import atexit
import ctypes
import threading
import traceback
from collections import defaultdict, deque
from contextlib import contextmanager
from types import SimpleNamespace

import torch

LIBRARY = ctypes.PyDLL("libascendcl.so")
capacity, used, _capture = (
    ctypes.c_size_t.in_dll(LIBRARY, f"pretend_{name}") for name in ("capacity", "used", "capture")
)
_launches, _waits = (ctypes.c_long.in_dll(LIBRARY, f"pretend_{x}") for x in ("launches", "waits"))
_graphs, _downloads, _callbacks = defaultdict(list), deque(), []
# Any thread may wait, and no wait may return while another thread is still delivering.
_delivery = threading.RLock()


def totals():
    """The launches and the host's waits so far. A replayed graph is one launch."""
    return _launches.value, _waits.value


@contextmanager
def counting():
    counts, (launches, waits) = SimpleNamespace(), totals()
    yield counts
    counts.launches, counts.waits = _launches.value - launches, _waits.value - waits


def wait():
    if LIBRARY.pretend_wait():
        raise RuntimeError("The host cannot wait for a stream that is being captured.")


def is_capturing():
    return bool(_capture.value)


def submit(work):
    """A graph keeps only addresses, so captured `work` must not keep any `npu` tensor alive."""
    if is_capturing():
        _graphs[_capture.value].append(work)
    else:
        work()


def download_later(target, source):
    """Until the host has waited, it finds nonsense in `target`."""
    with _delivery:
        _downloads.append((target, source.clone()))
        target.fill_(-7)


def storage_at(address, size):
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)


def on_host(tensor):
    """A CPU tensor on the same bytes, which does not own them."""
    storage, view = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype, device="cpu")
    if not tensor.numel():
        return view.new_empty(tensor.shape)
    bytes_ = storage_at(storage.data_ptr(), storage.nbytes())
    return view.set_(bytes_, tensor.storage_offset(), tensor.shape, tensor.stride())


def set_callback(name, function, *argument_types):
    """An exception becomes a failed call, as nothing can be raised through C."""

    def guarded(*arguments):
        try:
            with torch.inference_mode():
                function(*arguments)
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(guarded))
    pointer = ctypes.c_void_p.in_dll(LIBRARY, f"pretend_on_{name}")
    pointer.value = ctypes.cast(_callbacks[-1], ctypes.c_void_p).value


def _deliver():
    with _delivery:
        while _downloads:
            target, source = _downloads.popleft()
            target.copy_(source)


def _replay(graph):
    for work in _graphs[graph]:
        work()


set_callback("wait", _deliver)
set_callback("replay", _replay, ctypes.c_size_t)
# torch_npu waits once more as it unloads, when Python can no longer be called.
atexit.register(setattr, ctypes.c_void_p.in_dll(LIBRARY, "pretend_on_wait"), "value", None)

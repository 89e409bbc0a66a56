"""HCCL's C functions, beneath torch_npu's real process group. gloo carries their bytes."""

import ctypes
import os
import tempfile
from datetime import timedelta

import torch
from torch import distributed

from tests.npu.pretend_cann import runtime

# By their numbers in hccl_types.h.
_DTYPES = {
    0: torch.int8, 2: torch.int32, 3: torch.float16, 4: torch.float32, 5: torch.int64,
    7: torch.uint8, 11: torch.bfloat16,
}  # fmt: skip
_SUM = 0
_LOW_HALF = 2**32 - 1  # the rest of a register that holds a 32-bit argument is undefined

_groups, _sends = [None], []


def install():
    def dispatch(name, arguments):
        _CALLS[name.decode()](*arguments[:7])

    runtime.set_callback("collective", dispatch, ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t))


def _buffer(address, count, kind):
    dtype = _DTYPES[kind & _LOW_HALF]
    storage = runtime.storage_at(address, count * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def _get_root_info(info, *_):
    """The ranks meet in a file, which the last of them deletes."""
    handle, path = tempfile.mkstemp(prefix="pretend-hccl-")
    os.close(handle)
    ctypes.memmove(info, os.fsencode(path) + b"\0", len(path) + 1)


def _connect(ranks, info, rank, handle, *_):
    ranks, rank = ranks & _LOW_HALF, rank & _LOW_HALF
    store = distributed.FileStore(os.fsdecode(ctypes.string_at(info)), ranks)
    ctypes.c_size_t.from_address(handle).value = len(_groups)
    _groups.append(distributed.ProcessGroupGloo(store, rank, ranks, timedelta(seconds=300)))


def _gathered(group, own):
    parts = [torch.empty_like(own) for _ in range(group.size())]
    group.allgather([parts], [own]).wait()
    return torch.stack(parts)


def _all_reduce(source, target, count, kind, operation, group, _):
    assert operation & _LOW_HALF == _SUM
    own, total = _buffer(source, count, kind), _buffer(target, count, kind)
    runtime.submit(lambda: total.copy_(_gathered(_groups[group], own).sum(0)))


def _all_gather(source, target, count, kind, group, *_):
    own, whole = _buffer(source, count, kind), _buffer(target, count * _groups[group].size(), kind)
    runtime.submit(lambda: whole.copy_(_gathered(_groups[group], own).flatten()))


def _broadcast(address, count, kind, root, group, *_):
    own = _buffer(address, count, kind)
    runtime.submit(lambda: own.copy_(_gathered(_groups[group], own)[root & _LOW_HALF]))


def _send(address, count, kind, peer, group, *_):
    """The host does not wait for the receiver."""
    copy = _buffer(address, count, kind).clone()
    _sends.append((copy, _groups[group].send([copy], peer & _LOW_HALF, 0)))


def _receive(address, count, kind, peer, group, *_):
    _groups[group].recv([_buffer(address, count, kind)], peer & _LOW_HALF, 0).wait()


def _connect_with_config(ranks, info, rank, config, handle, *_):
    _connect(ranks, info, rank, handle)


_CALLS = {
    "HcclGetRootInfo": _get_root_info,
    "HcclCommInitRootInfo": _connect,
    "HcclCommInitRootInfoConfig": _connect_with_config,
    "HcclAllReduce": _all_reduce,
    "HcclAllGather": _all_gather,
    "HcclBroadcast": _broadcast,
    "HcclSend": _send,
    "HcclRecv": _receive,
}

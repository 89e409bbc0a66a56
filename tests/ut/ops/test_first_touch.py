import ctypes
import mmap
import os
import re
import threading

import pytest
import torch

from backend_plugin.devices.cpu.first_touch import make_resident
from tests.support.tools import lack

PAGES = 16


def resident_pages(tensor):
    flags = (ctypes.c_ubyte * PAGES)()
    address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
    assert ctypes.CDLL(None).mincore(address, size, flags) == 0
    return [page for page, flag in enumerate(flags) if flag & 1]


def refuse_to_start(_):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize(("threads", "can_start"), [(1, True), (2, True), (64, True), (4, False)])
def test_just_the_tensors_pages_become_resident_and_keep_their_data(
    monkeypatch, threads, can_start
):
    if not can_start:
        monkeypatch.setattr(threading.Thread, "start", refuse_to_start)
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 14):
        lack("Linux populates pages on request from 5.14")
    memory = mmap.mmap(-1, PAGES * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    pages = torch.frombuffer(memory, dtype=torch.int16).view(PAGES, -1)
    pages[2, 0] = 7
    make_resident([pages[1:3], pages[5:7, 3:9], pages[8:8], pages[-1, -1:]], threads)
    assert resident_pages(pages) == [1, 2, 5, 6, 15]
    assert pages.sum() == pages[2, 0] == 7

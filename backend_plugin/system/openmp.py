"""Finds the OpenMP library that torch computes with."""

import ctypes
import sys


def torchs_openmp() -> ctypes.CDLL:
    """A handle that has OpenMP's functions, if torch is imported and has OpenMP.

    conda's torch keeps LLVM's OpenMP out of the global namespace. A handle to torch's own module
    finds it in any build, because the loader also searches a library's dependencies.
    """
    return ctypes.CDLL(getattr(sys.modules.get("torch._C"), "__file__", None))

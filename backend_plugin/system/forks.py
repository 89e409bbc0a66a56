"""Lets a process that has used torch's threads start an engine."""

import ctypes
import os

_OMP_PAUSE_HARD = 2


def make_forks_safe() -> None:
    """Have OpenMP stop its idle threads before each fork. It starts them again when it needs them.

    vLLM forks its engine. A child inherits OpenMP's record of the threads but not the threads, and
    would wait for them for ever. If this OpenMP cannot stop them, vLLM is told to spawn instead.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_HARD))
    else:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

"""Lets a process that has used torch's threads start an engine."""

import os
from functools import cache

from backend_plugin.system.openmp import torchs_openmp

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_OMP_PAUSE_HARD = 2


@cache
def start_method_was_given() -> bool:
    """Whether the variable was set at the first call, before vLLM's command line fills it in."""
    return START_METHOD in os.environ


def openmp_can_pause() -> bool:
    return hasattr(torchs_openmp(), "omp_pause_resource_all")


def make_forks_safe() -> None:
    """Have OpenMP stop its idle threads before each fork. It starts them again when it needs them.

    vLLM forks its engine. A child inherits OpenMP's record of the threads but not the threads, and
    would wait for them for ever. If this OpenMP cannot stop them, vLLM is told to spawn instead.
    """
    if openmp_can_pause():
        pause = torchs_openmp().omp_pause_resource_all
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_HARD))
    else:
        os.environ.setdefault(START_METHOD, "spawn")

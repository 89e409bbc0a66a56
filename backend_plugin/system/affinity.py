"""Keeps this process's threads on the CPUs that it was given, whatever OpenMP does to them.

Under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, importing torch pins the importing thread to
one place. Every process and thread that it starts then inherits that one CPU.
"""

import ctypes
import os
from collections.abc import Collection
from contextlib import suppress

from backend_plugin.system.openmp import torchs_openmp


def openmp_places() -> list[set[int]]:
    """The sets of CPUs that OpenMP pins threads to. Empty if it pins none. Import torch first."""
    openmp = torchs_openmp()
    if not hasattr(openmp, "omp_get_num_places") or not openmp.omp_get_proc_bind():
        return []
    places = []
    for place in range(openmp.omp_get_num_places()):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def undo_openmp_pinning() -> None:
    """Restore this thread's original affinity mask, which is the union of OpenMP's places."""
    places = openmp_places()
    # Any other mask than the first place is one that the program has chosen since, and stays.
    if places and os.sched_getaffinity(0) == places[0]:
        os.sched_setaffinity(0, set().union(*places))


def confine_threads(cpus: Collection[int]) -> None:
    """Let every thread of this process run on any of these CPUs, and on no other."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):  # the thread has just ended
            os.sched_setaffinity(int(thread), cpus)

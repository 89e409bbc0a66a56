"""Keeps Python's garbage collector from slowing the start-up of vLLM's own processes.

Importing vLLM creates over a million lasting objects, and each full collection walks all of them.
"""

import gc
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

# How the names begin of the processes that vLLM starts to run its workers. If a release renamed
# them, start-up would only be slower.
_WORKER_PROCESSES = ("EngineCore", "VllmWorker")
# In collections of the middle generation. Importing vLLM causes about half as many.
_BETWEEN_FULL_COLLECTIONS = 400
_OLDEST_GENERATION = 2
_FROZEN_BY_PYTHON = 1000  # Python 3.12 counts its few hundred immortal objects as frozen


@cache
def postpone_first_full_collection() -> None:
    """Postpones the next full collection, but only in `vllm serve` and in vLLM's workers.

    The usual thresholds return with that collection, whether it falls due or is asked for.
    """
    is_server = [os.path.basename(word) for word in sys.argv[:2]] == ["vllm", "serve"]
    if not (is_server or multiprocessing.current_process().name.startswith(_WORKER_PROCESSES)):
        return
    usual = gc.get_threshold()
    postponed = (*usual[:2], max(usual[2], _BETWEEN_FULL_COLLECTIONS))

    # This stays registered, because removing it during a collection would skip the next callback.
    def resume(phase: str, details: dict[str, int]) -> None:
        is_full = phase == "stop" and details["generation"] == _OLDEST_GENERATION
        if is_full and gc.get_threshold() == postponed:  # other code may since have set its own
            gc.set_threshold(*usual)

    gc.set_threshold(*postponed)
    gc.callbacks.append(resume)


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """Within it, collections skip the objects that already exist.

    vLLM's loader asks for full collections, to free what the loading has left behind. Each would
    also walk the million objects that importing vLLM has made.
    """
    # If the program has frozen objects itself, our `unfreeze` would undo that.
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()

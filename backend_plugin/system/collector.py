"""Keeps Python's garbage collector from slowing start-up.

Importing vLLM makes over a million lasting objects. Each full collection walks all of them, which
adds up to a quarter of the time to the first token.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

# Collections of the middle generation. vLLM's imports cause about half as many.
_BETWEEN_FULL_COLLECTIONS = 400
_OLDEST_GENERATION = 2
_FROZEN_BY_PYTHON = 1000  # 3.12 counts its few hundred immortal objects as frozen


@cache
def postpone_full_collection() -> None:
    """Only the next one. The usual pace returns with it, whether it is asked for or falls due."""
    usual = gc.get_threshold()
    postponed = (*usual[:2], max(usual[2], _BETWEEN_FULL_COLLECTIONS))

    # It stays registered: leaving during a collection would make Python skip the next callback.
    def resume(phase: str, details: dict[str, int]) -> None:
        is_full = phase == "stop" and details["generation"] == _OLDEST_GENERATION
        if is_full and gc.get_threshold() == postponed:  # or the program has since chosen its own
            gc.set_threshold(*usual)

    gc.set_threshold(*postponed)
    gc.callbacks.append(resume)


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """vLLM's loader asks for full collections, to free what the loading itself left behind."""
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:  # someone else's, which a thaw would undo
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()

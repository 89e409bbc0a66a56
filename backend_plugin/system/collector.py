"""Keeps Python's garbage collector from slowing a worker down while it loads a model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_PYTHON = 1000  # Python 3.12 counts its few hundred immortal objects as frozen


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

"""The plugin's logger, and warnings for tuning that the system refuses."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

# A child of vLLM's logger takes its format, level and destination without importing it.
logger = logging.getLogger("vllm.backend_plugin")


@cache
def warn_once(message: str) -> None:
    logger.warning(message)


@contextmanager
def best_effort(action: str) -> Iterator[None]:
    """Turn the system's refusal of `action` into one warning."""
    try:
        yield
    except OSError as error:
        warn_once(f"Could not {action} ({error}). Serving goes on, perhaps more slowly.")

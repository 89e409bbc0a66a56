"""Times a library from the samples of speech to their text."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16_000
Samples = NDArray[np.float32]


class Transcriber:
    """`transcribe` returns the text, and how many tokens of text it generated."""

    def __init__(self, transcribe: Callable[[Samples], tuple[str, int]]) -> None:
        self._transcribe = transcribe
        self._turns = 0

    def __call__(self, file: str) -> dict[str, Any]:
        # Slightly quieter in each turn, or vLLM would find the work in its caches of media.
        self._turns += 1
        samples = np.load(file) * np.float32(0.9999**self._turns)
        start = time.perf_counter()
        text, tokens = self._transcribe(samples)
        return {"seconds": time.perf_counter() - start, "text": text, "tokens": tokens}

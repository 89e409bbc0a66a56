"""The CPU's sampling ops."""

from typing import Any


class CpuSamplingOps:
    def __init__(self, library: Any) -> None:
        self._library = library

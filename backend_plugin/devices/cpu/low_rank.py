"""The CPU's ops for LoRA adapters."""

from typing import Any


class CpuLowRankOps:
    def __init__(self, library: Any) -> None:
        pass

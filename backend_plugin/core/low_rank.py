"""The operations that a device provides for LoRA adapters."""

from typing import Protocol


class LowRankOps(Protocol):
    """A part of `Ops`."""

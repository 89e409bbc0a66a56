"""The operations that a device provides for sampling."""

from typing import Protocol


class SamplingOps(Protocol):
    """A part of `Ops`."""

"""Lets a KV connector hear when a layer's cache is written, so that it can send it at once."""

from collections.abc import Callable

import torch


class ReportsCache:
    on_cached: Callable[[], None] | None = None

    def report_cached(self) -> None:
        # A compiled graph cannot call back. Its layers are sent when the step ends.
        if self.on_cached is not None and not torch.compiler.is_compiling():
            self.on_cached()

"""Pads a draft network's inputs to bucket shapes, for devices that compile each shape."""

import torch
from torch import Tensor

from backend_plugin.core.plan import StepPlan
from backend_plugin.runner.buckets import fit
from backend_plugin.runner.padding import PaddedStep, Passes, map_rows, to_device
from backend_plugin.runner.speculation.network import DraftNetwork


class PaddedNetwork:
    """A `DraftNetwork` that takes and returns CPU tensors, and wraps one that runs on a device."""

    def __init__(self, network: DraftNetwork, passes: Passes, device: torch.device) -> None:
        self._network, self.passes, self._device = network, passes, device
        self.is_head, self.modules = network.is_head, network.modules
        self.max_length = network.max_length

    def absorb(self, features: Tensor) -> Tensor:
        sizes = self.passes.buckets.long_tokens
        return map_rows(self._network.absorb, features, sizes, self._device)

    def run(self, plan: StepPlan, hidden: Tensor | None, module: int) -> tuple[Tensor, Tensor]:
        return self.passes.run(plan, lambda one: self.run_pass(one, hidden, module))

    def run_pass(
        self, one: PaddedStep, hidden: Tensor | None, module: int
    ) -> tuple[Tensor, Tensor]:
        """Runs one padded pass. `hidden` covers the whole step. The results stay on the device."""
        if hidden is not None and self.is_head:
            rows = to_device(hidden[one.rows], one.shape.tokens, self._device)
            return self._network.run(one, rows, module)
        return self._network.run(one, None, module)

    def predict(self, hidden: Tensor, module: int) -> list[int]:
        rows = fit(len(hidden), self.passes.buckets.short_tokens)
        return self._network.predict(to_device(hidden, rows, self._device), module)[: len(hidden)]

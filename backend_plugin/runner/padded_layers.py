"""Runs a module on the CPU, and only its layers with weights on a device with static shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from backend_plugin.runner.buckets import fit
from backend_plugin.runner.padding import to_cpu, to_device


class PaddedLayers:
    """Each such layer must treat its rows alike, as a linear layer or a norm does."""

    def __init__(self, module: nn.Module, sizes: Sequence[int], device: torch.device) -> None:
        self._module, self._sizes, self._device = module, sizes, device
        self._warmed_up: set[nn.Module] = set()
        self._rows = torch.Size()  # the leading dimensions of the input that is being computed

    def __call__(self, **inputs: Any) -> Any:
        # These hooks see every layer, since a module may call layers that are not among its own.
        with register_module_forward_pre_hook(self._pad), register_module_forward_hook(self._unpad):
            return self._module(**inputs)

    def _pad(self, layer: nn.Module, arguments: tuple[Tensor]) -> Any:
        if not _has_weights(layer):
            return arguments
        (x,) = arguments
        self._rows, rows = x.shape[:-1], x.reshape(-1, x.shape[-1])
        if layer not in self._warmed_up:
            self._warmed_up.add(layer)
            for size in self._sizes:
                to_cpu(_first(layer.forward(to_device(rows[:1], size, self._device))))
        return (to_device(rows, fit(len(rows), self._sizes), self._device),)

    def _unpad(self, layer: nn.Module, arguments: object, out: Any) -> Any:
        if not _has_weights(layer):
            return out
        rows = to_cpu(_first(out))[: self._rows.numel()]
        rows = rows.view(*self._rows, rows.shape[1])
        return (rows, *out[1:]) if isinstance(out, tuple) else rows


def _has_weights(layer: nn.Module) -> bool:
    return any(True for _ in layer.parameters(recurse=False))


def _first(out: Tensor | tuple[Tensor, ...]) -> Tensor:
    """vLLM's linear layers may also return a bias."""
    return out[0] if isinstance(out, tuple) else out

"""Gaudi's ops. No shape here depends on a tensor's values."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.devices.hpu.attention import AttentionOps
from backend_plugin.devices.hpu.experts import ExpertOps
from backend_plugin.devices.hpu.fallback import note_fallback
from backend_plugin.devices.hpu.recurrent import RecurrentOps
from backend_plugin.devices.hpu.vendor import Bridge
from backend_plugin.devices.reference.ops import ReferenceOps


class HpuOps(AttentionOps, RecurrentOps, ExpertOps, ReferenceOps):
    def __init__(self, device: torch.device, bridge: Bridge) -> None:
        super().__init__(device)
        self.bridge = bridge

    def upload(self, array: NDArray[Any]) -> Tensor:
        """A fresh copy has plain strides. The bridge needs no pinned memory to go on at once."""
        return torch.from_numpy(array.copy()).to(self.device, non_blocking=True)

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        residual: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> Tensor:
        if weight is None or weight_offset:
            note_fallback("FusedRMSNorm", "a norm without a weight, or with an offset to it")
            return super().rms_norm(x, weight, epsilon, residual, weight_offset)
        return self.bridge.rms_norm(x if residual is None else residual.add_(x), weight, epsilon)

    def rotary_embedding(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin: Tensor,
        head_size: int,
        neox_style: bool,
    ) -> None:
        # The kernel takes an angle for each element, not for each pair.
        cos, sin = (
            torch.cat([half, half], 2) if neox_style else torch.stack([half, half], 3).flatten(2)
            for half in cos_sin.index_select(0, positions)[:, None].chunk(2, 2)
        )
        for tensor in (query,) if key is None else (query, key):
            heads = tensor if tensor.dim() == 3 else tensor.unflatten(1, (-1, head_size))
            rotary = heads[..., : cos_sin.shape[1]]
            rotary.copy_(self.bridge.rotate(rotary, cos, sin, neox_style))

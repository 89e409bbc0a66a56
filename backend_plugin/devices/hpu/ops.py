"""Gaudi's ops. No shape here depends on a tensor's values."""

from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.ops import Experts
from backend_plugin.devices.hpu.attention import AttentionOps
from backend_plugin.devices.hpu.fallback import note_fallback
from backend_plugin.devices.hpu.recurrent import RecurrentOps
from backend_plugin.devices.hpu.vendor import Bridge
from backend_plugin.devices.reference.linear import activate_experts
from backend_plugin.devices.reference.ops import ReferenceOps

# Bounds the activations of a layer with hundreds of experts.
_EXPERTS_AT_ONCE = 8


class HpuOps(AttentionOps, RecurrentOps, ReferenceOps):
    def __init__(self, device: torch.device, bridge: Bridge) -> None:
        super().__init__(device)
        self.bridge = bridge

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

    def mix_experts(self, x: Tensor, prepared: Any, chosen: Tensor, weights: Tensor) -> Tensor:
        """Every expert computes every token, as gathering its own would give varying shapes."""
        experts: Experts = prepared
        ids = torch.arange(len(experts.up), device=x.device)
        shares = ((ids[:, None, None] == chosen) * weights).sum(2, keepdim=True)
        total = torch.zeros_like(x, dtype=torch.float32)
        for first in range(0, len(ids), _EXPERTS_AT_ONCE):
            some = slice(first, first + _EXPERTS_AT_ONCE)
            inner = _project(x, experts.up, experts.up_bias, some).float()
            inner = activate_experts(inner.flatten(0, 1), experts.activation)
            inner = inner.unflatten(0, (-1, len(x)))
            out = _project(inner.to(x.dtype), experts.down, experts.down_bias, some)
            total = total + (out * shares[some]).masked_fill(shares[some] == 0, 0).sum(0)
        return total.to(x.dtype)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, experts: slice) -> Tensor:
    out = x @ weight[experts].mT
    return out if bias is None else out + bias[experts, None]

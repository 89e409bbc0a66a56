"""Attention's masks. The layers that have one window share them for a whole pass."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class PrefillMasks:
    bias: Tensor  # [1, 1, queries, keys], in the form that FusedSDPA takes
    unused: Tensor  # [keys, 1, 1]: those that no query sees


@dataclass(frozen=True)
class FlatMasks:
    hidden: Tensor  # [blocks, 1, width, keys]
    unused: Tensor  # [blocks, keys, 1, 1]: those that no query sees
    owns: Tensor  # float32 [requests, blocks]: 1 where the request owns the block


def prefill_masks(positions: Tensor, keys: int, window: int, dtype: torch.dtype) -> PrefillMasks:
    places = torch.arange(keys, device=positions.device)
    unused = places > positions[-1:]
    if window:
        unused = unused | (places <= positions[:1] - window)
    bias = _as_bias(_hidden(positions[:, None] - places, window), dtype)
    return PrefillMasks(bias, unused[:, None, None])


def flat_masks(behind: Tensor, owners: Tensor, requests: int, window: int) -> FlatMasks:
    """`behind` is [blocks, width, keys]."""
    hidden = _hidden(behind, window)
    owns = torch.arange(requests, device=owners.device)[:, None] == owners
    return FlatMasks(hidden[:, None], hidden.all(1)[..., None, None], owns.float())


def encoder_bias(sequences: Tensor, window: int, dtype: torch.dtype) -> Tensor:
    """`sequences` holds the number of each token's sequence."""
    hidden = sequences[:, None] != sequences
    if window:
        places = torch.arange(len(sequences), device=sequences.device)
        hidden = hidden | ((places[:, None] - places).abs() >= window)
    return _as_bias(hidden, dtype)


def _hidden(behind: Tensor, window: int) -> Tensor:
    """`behind` is how far each key lies behind each query."""
    return (behind < 0) | (behind >= window) if window else behind < 0


def _as_bias(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    hidden = hidden[None, None]
    return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -math.inf)

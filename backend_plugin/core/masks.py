"""The attention mask of a mixed step, for devices whose kernels need one in memory.

Full masks are built from each step's own lengths and never kept, so none can be stale or short.
For a cache group's mask, take the positions and lengths from `StepPlan.seen_by(group)`.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

COMPRESSED_SIZE = 2048


def hidden_value(dtype: torch.dtype) -> float:
    """The value that hides a key. A float mask is added to the scores, and others hold flags."""
    if not dtype.is_floating_point:
        return 1
    # Ascend's bfloat16 kernels expect this finite value.
    return -10000.0 if dtype == torch.bfloat16 else -math.inf


def full_mask(
    positions: Tensor | Sequence[int],
    seq_lens: Tensor | Sequence[int],
    dtype: torch.dtype,
    *,
    window: int = 0,
    lookahead: Tensor | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """A causal mask of [tokens, longest sequence].

    With a `window`, a token sees only that many keys, its own included. With `lookahead`, each
    token also sees its own number of later keys.
    """
    width = int(max(seq_lens, default=0))
    queries = torch.as_tensor(positions, dtype=torch.int64, device=device)[:, None]
    keys = torch.arange(width, device=queries.device)
    # Compared directly, since a matrix of int64 distances would be far larger than the mask.
    hidden = keys > (queries if lookahead is None else queries + lookahead[:, None])
    if window:
        hidden |= keys <= queries - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, hidden_value(dtype))


@cache
def compressed_mask(dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """A fixed causal triangle for all steps. The kernel aligns it with a request's last token."""
    return full_mask(range(COMPRESSED_SIZE), [COMPRESSED_SIZE], dtype, device=device)

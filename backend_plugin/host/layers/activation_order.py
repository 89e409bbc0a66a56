"""Runs experts whose checkpoint is in activation order, where each has its own order of inputs."""

from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.ops import Ops

# Each token is copied for each of its experts. This limits the memory that the copies take.
_MOST_COPIES = 4096


def mix_reordered_experts(
    ops: Ops, x: Tensor, prepared: Any, orders: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Like `ops.mix_experts`, but expert `e` is given `x[:, orders[e]]`.

    The op gives all of a row's experts the same inputs, so each choice becomes a row of its own.
    """
    choices, mixed = chosen.shape[1], []
    tokens = _MOST_COPIES // choices
    for rows, ids, shares in zip(*(t.split(tokens) for t in (x, chosen, weights)), strict=True):
        copies = torch.cat([rows.gather(1, orders.index_select(0, expert)) for expert in ids.T])
        outputs = ops.mix_experts(copies, prepared, ids.T.reshape(-1, 1), shares.T.reshape(-1, 1))
        # `sum` may choose its order by the batch's shape, which would break batch invariance.
        first, *others = outputs.unflatten(0, (choices, len(rows)))
        total = first.float()
        for output in others:
            total = total + output
        mixed.append(total.to(x.dtype))
    return torch.cat(mixed)

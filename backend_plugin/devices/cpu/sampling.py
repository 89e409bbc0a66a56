"""The CPU's sampling ops. Each takes all of its rows in one call to C++."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.sampling import Draw, Penalties


class CpuSamplingOps:
    def __init__(self, library: Any) -> None:
        self._mask_logits = library.mask_logits.default
        self._penalise_logits = library.penalise_logits.default
        self._choose_tokens = library.choose_tokens.default

    def mask_logits(self, logits: Tensor, bitmasks: Mapping[int, NDArray[np.int32]]) -> None:
        if rows := sorted(bitmasks):
            words = torch.from_numpy(np.stack([bitmasks[row] for row in rows]))
            self._mask_logits(logits, _tensor(rows, np.int32), words)

    def penalise_logits(self, logits: Tensor, penalties: Mapping[int, Penalties]) -> None:
        if rows := sorted(penalties):
            own = [penalties[row] for row in rows]
            self._penalise_logits(
                logits,
                _tensor(rows, np.int32),
                _tensor(np.cumsum([0, *(len(one.seen) for one in own)]), np.int32),
                torch.from_numpy(np.concatenate([one.seen for one in own])),
                _tensor([one[1:] for one in own], np.float32),
            )

    def choose_tokens(
        self, logits: Tensor, draws: Sequence[Draw], keep_processed: bool = False
    ) -> tuple[Tensor, Tensor]:
        tokens, best = torch.empty(len(draws), dtype=torch.int64), logits.new_empty(len(draws))
        self._choose_tokens(tokens, best, logits, _tensor(draws, np.float32), keep_processed)
        return tokens, best


def _tensor(values: Any, dtype: type[np.generic]) -> Tensor:
    """NumPy reads a list several times as fast as torch does."""
    return torch.from_numpy(np.array(values, dtype))

"""Applies structured output's token masks."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def apply_grammar_mask(logits: Tensor, bitmask: NDArray[np.int32]) -> None:
    """Keep token t of `logits`, [vocab], only if bit t % 32 of word t // 32 is set."""
    allowed = np.unpackbits(bitmask.view(np.uint8), count=len(logits), bitorder="little")
    logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -math.inf)

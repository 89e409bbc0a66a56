"""Divides a pass into pieces, for the metadata of both the attention and the recurrent ops."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.plan import StepPlan
from backend_plugin.runner.buckets import Shape
from backend_plugin.runner.padding import PaddedStep, pad

_UNPADDED_WIDTH = 4


@dataclass(frozen=True)
class Piece:
    """Neighbouring requests that one kernel computes, laid out as a grid with a row for each."""

    shape: Shape
    requests: slice
    tokens: slice
    counts: NDArray[np.int64]  # [real requests]

    @property
    def real(self) -> NDArray[np.bool_]:
        """[requests, width]: which cells hold a token."""
        return np.arange(self.shape.width) < pad(self.counts, self.shape.requests)[:, None]

    @property
    def grid(self) -> NDArray[np.int64]:
        """[requests, width]: each cell's token. Padding repeats a real one."""
        ends = np.cumsum(self.counts)[:, None]
        tokens = ends - self.counts[:, None] + np.arange(self.shape.width)
        return pad(np.minimum(tokens, ends - 1), self.shape.requests)

    @property
    def cells(self) -> NDArray[np.int64]:
        """[tokens]: each token's cell."""
        return pad(np.flatnonzero(self.real), self.shape.tokens)


def pieces_of(step: StepPlan) -> list[Piece]:
    """A padded pass is one piece. Any other step, such as the self-test's, keeps its own sizes."""
    counts = np.diff(step.query_starts).astype(np.int64)
    if isinstance(step, PaddedStep):
        return [Piece(step.shape, slice(None), slice(0, step.shape.tokens), counts)]
    pieces = []
    long = counts > _UNPADDED_WIDTH
    for _, run in groupby(range(len(counts)), lambda index: index if long[index] else None):
        first, *others = run
        end = first + 1 + len(others)
        own = counts[first:end]
        shape = Shape(bool(long[first]), int(own.sum()), len(own), int(own.max()), blocks=0)
        tokens = slice(int(step.query_starts[first]), int(step.query_starts[end]))
        pieces.append(Piece(shape, slice(first, end), tokens, own))
    return pieces


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy to the device: a mask as it is, and indices as the int64 that `index_copy_` needs."""
    dtype = np.bool_ if array.dtype == np.bool_ else np.int64
    # Copied first, because a compiled graph is specific to its inputs' strides, and a view's vary.
    fresh: np.ndarray = np.empty(array.shape, dtype)
    fresh[...] = array
    return torch.from_numpy(fresh).to(device, non_blocking=True)

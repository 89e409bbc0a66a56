"""Reads a tensor of a GGUF file, or some of its rows, in the order that transformers has."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.errors import PluginError
from backend_plugin.host.gguf.blocks import FLOAT_TYPES, Rows, as_floats
from backend_plugin.host.gguf.file import TensorPlace, read_rows

Order = NDArray[np.int_]


class Tiles(NamedTuple):
    """Heads in groups, stored as every group's first head, then every second, etc."""

    group_size: int = 1
    head_size: int = 1

    def places(self, size: int) -> Order:
        """Where each of `size` rows or columns is stored."""
        return np.arange(size).reshape(self.group_size, -1, self.head_size).swapaxes(0, 1).flatten()


@dataclass(frozen=True, eq=False)
class FileTensor:
    name: str  # in the file
    path: Path
    place: TensorPlace
    # The stored row for each row of a matrix, or the stored element for each of a vector.
    row_order: Order | None = None
    column_tiles: Tiles = Tiles()  # noqa: RUF009

    @property
    def is_quantized(self) -> bool:
        return self.place.type not in FLOAT_TYPES

    @property
    def height(self) -> int:
        """The rows of a matrix or of one expert, or the length of a vector."""
        return self.place.shape[-2:][0] if self.row_order is None else len(self.row_order)

    @property
    def shape(self) -> list[int]:
        stored = self.place.shape
        return [*stored[:-2], self.height, stored[-1]] if len(stored) > 1 else [self.height]

    def with_rows(self, order: Order) -> "FileTensor":
        return replace(self, row_order=order if self.row_order is None else self.row_order[order])

    def rows(self, rows: range) -> Rows:
        """Their columns are as the file has them."""
        if self.row_order is None or len(self.place.shape) == 1 or not rows:
            return read_rows(self.path, self.place, rows)
        experts, within = np.divmod(np.arange(rows.start, rows.stop), self.height)
        stored = experts * self.place.shape[-2] + self.row_order[within]
        span = range(int(stored.min()), int(stored.max()) + 1)
        return read_rows(self.path, self.place, span)[stored - span.start]

    def floats(self, expert: int | None = None) -> Tensor:
        """The whole tensor, or one matrix of three dimensions."""
        shape = self.shape if expert is None else self.shape[1:]
        count = math.prod(shape[:-1])
        first = count * (expert or 0)
        values = as_floats(self.rows(range(first, first + count)), self.place.type)
        if self.column_tiles.group_size > 1:
            values = values[:, self.column_tiles.places(shape[-1])]
        if self.row_order is not None and len(self.place.shape) == 1:
            values = values[:, self.row_order]
        return values.view(shape)

    def require_shape(self, *shape: int) -> None:
        if self.shape != list(shape):
            raise PluginError(
                f"The tensor {self.name} of {self.path} has the shape {self.shape}, but the "
                f"file's metadata implies {list(shape)}. Download or write the file again."
            )

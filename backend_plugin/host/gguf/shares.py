"""Reads one rank's share of a quantized matrix, in the form that a device packs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backend_plugin.core.errors import PluginError
from backend_plugin.core.ops import Ops
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.host.gguf import blocks
from backend_plugin.host.gguf.tensor import FileTensor

# No more weights than this are in floats at once, while a matrix is rounded.
_WEIGHTS_AT_ONCE = 2**22


class Share(NamedTuple):
    tensor: FileTensor
    rows: range
    columns: range

    @property
    def stored_columns(self) -> list[range]:
        """Where the file has the columns. A rank has the same stretch of every tile."""
        tiles, width = self.tensor.column_tiles.group_size, self.tensor.shape[-1]
        if len(self.columns) == width:
            return [self.columns]
        first, size = self.columns.start // tiles, len(self.columns) // tiles
        return [range(start, start + size) for start in range(first, width, width // tiles)]

    def of_expert(self, expert: int) -> "Share":
        first = expert * self.tensor.shape[1] + self.rows.start
        return self._replace(rows=range(first, first + len(self.rows)))


class Matrix(NamedTuple):
    """Shares whose rows follow each other, and then `padding` rows of zeros."""

    shares: Sequence[Share]
    padding: int = 0

    @property
    def exact_type(self) -> str | None:
        """The type in which the matrix keeps its values, or None if it must be rounded."""
        kind, *others = {share.tensor.place.type for share in self.shares}
        cuts_a_block = len(self.shares[0].stored_columns[0]) % blocks.block_sizes(kind)[0]
        return kind if kind in blocks.EXACT_TYPES and not others and not cuts_a_block else None

    @property
    def weights(self) -> int:
        return (sum(len(x.rows) for x in self.shares) + self.padding) * len(self.shares[0].columns)

    @property
    def packed_bytes(self) -> int:
        bits = blocks.PACKED_BITS[kind] if (kind := self.exact_type) else blocks.ROUNDED_BITS
        return int(self.weights * bits / 8)

    @property
    def input_order(self) -> Tensor | None:
        """The input that each column takes. A block spans several heads, so columns cannot move."""
        tensor, _, columns = self.shares[0]
        tiles = tensor.column_tiles
        return (
            torch.from_numpy(tiles.places(len(columns)).argsort()) if tiles.group_size > 1 else None
        )

    def of_expert(self, expert: int) -> "Matrix":
        return Matrix([share.of_expert(expert) for share in self.shares])

    def read(self, dtype: torch.dtype, ops: Ops) -> QuantizedWeight:
        if kind := self.exact_type:
            parts = [_exact_rows(share, kind) for share in self.shares]
            parts.append(np.zeros((self.padding, parts[0].shape[1]), np.uint8))
            return blocks.EXACT_TYPES[kind](np.concatenate(parts), dtype)
        pieces = [ops.quantize(floats, 8) for floats in self._floats()]
        return replace(
            pieces[0],
            dtype=dtype,
            codes=torch.cat([x.codes for x in pieces]),
            scales=torch.cat([x.scales for x in pieces]),
            group_scales=torch.cat([x.group_scales for x in pieces if x.group_scales is not None]),
        )

    def _floats(self) -> Iterator[Tensor]:
        for share in self.shares:
            tensor, rows, _ = share
            step = max(1, _WEIGHTS_AT_ONCE // tensor.place.shape[-1])
            for first in range(0, len(rows), step):
                values = blocks.as_floats(
                    tensor.rows(rows[first : first + step]), tensor.place.type
                )
                if not values.isfinite().all():
                    raise _not_finite(tensor)
                yield torch.cat([values[:, x.start : x.stop] for x in share.stored_columns], 1)
        if self.padding:
            yield torch.zeros(self.padding, len(self.shares[0].columns), dtype=torch.float32)


def _exact_rows(share: Share, kind: str) -> blocks.Rows:
    values, size = blocks.block_sizes(kind)
    stored = share.tensor.rows(share.rows)
    runs = [
        stored[:, x.start // values * size : x.stop // values * size] for x in share.stored_columns
    ]
    rows = np.concatenate(runs, 1) if len(runs) > 1 else runs[0]
    if not blocks.has_finite_scales(rows, kind):
        raise _not_finite(share.tensor)
    return rows


def _not_finite(tensor: FileTensor) -> PluginError:
    return PluginError(
        f"The tensor {tensor.name} of {tensor.path} holds a value that is infinite or not a "
        "number. Download the file again."
    )

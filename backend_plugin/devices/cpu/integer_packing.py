"""Puts an integer weight into the layout of csrc/integer/layout.h."""

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.integers import GROUP_MULTIPLE, IntegerWeight

# This is kPanelOutputs in csrc/linear/problem.h.
PANEL_OUTPUTS = 16
_CACHE_LINE_BYTES = 64
# This is 0x80808080 as an int32. XOR with it adds 128 to each of four signed bytes.
_SIGN_BITS = -0x7F7F7F80


def panel_parts(weight: IntegerWeight) -> list[Tensor]:
    """The pieces of the packed matrix, each int8 [panels, bytes], to be joined along the bytes."""
    header = [_by_panel(weight.scales[:, None]).flatten(1)]
    groups = [_by_panel(part) for part in (weight.group_scales, weight.zeros) if part is not None]
    if groups:
        header.append(torch.cat(groups, 2).flatten(1))
    padding = -sum(part.shape[1] for part in header) % _CACHE_LINE_BYTES

    codes = weight.codes
    if missing := -codes.shape[1] % GROUP_MULTIPLE:
        codes = functional.pad(codes, (0, missing))
    # The kernel multiplies four codes at a time, so they move through the transpose as one int32.
    quads = codes.contiguous().view(torch.int32)
    quads = quads[:, 0::2] | quads[:, 1::2] << 4 if weight.levels else quads ^ _SIGN_BITS
    return [*header, codes.new_zeros(len(header[0]), padding), _by_panel(quads).flatten(1)]


def _by_panel(table: Tensor) -> Tensor:
    """Rearrange [outputs, columns] as [panels, columns, 16 outputs], and return its bytes."""
    if missing := -len(table) % PANEL_OUTPUTS:
        table = functional.pad(table, (0, 0, 0, missing))
    return table.unflatten(0, (-1, PANEL_OUTPUTS)).transpose(1, 2).contiguous().view(torch.int8)

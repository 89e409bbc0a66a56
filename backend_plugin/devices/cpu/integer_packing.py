"""Puts an integer weight into the layout of csrc/integer/layout.h."""

from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.integers import GROUP_MULTIPLE, IntegerWeight

PANEL_OUTPUTS = 16
_CACHE_LINE_BYTES = 64


class Grouping(IntEnum):
    NONE = 0
    INT8_SCALES = 1
    FLOAT16_SCALES = 2
    FLOAT16_SCALES_AND_ZEROS = 3


def format_of(weight: IntegerWeight) -> Tensor:
    """The `format` argument of the ops on packed weights."""
    if weight.group_scales is None:
        grouping = Grouping.NONE
    elif weight.group_scales.dtype == torch.int8:
        grouping = Grouping.INT8_SCALES
    elif weight.zeros is None:
        grouping = Grouping.FLOAT16_SCALES
    else:
        grouping = Grouping.FLOAT16_SCALES_AND_ZEROS
    bits, levels = (4, weight.levels) if weight.levels else (8, [0] * 16)
    return torch.tensor([bits, grouping, weight.group_size, *levels], dtype=torch.int32)


def panel_parts(weight: IntegerWeight) -> list[Tensor]:
    """Bytes, each [panels, any]. Side by side they are the packed matrix."""
    header = [_by_panel(weight.scales[:, None]).flatten(1)]
    groups = [_by_panel(part) for part in (weight.group_scales, weight.zeros) if part is not None]
    if groups:
        header.append(torch.cat(groups, 2).flatten(1))
    padding = -sum(part.shape[1] for part in header) % _CACHE_LINE_BYTES

    codes = weight.codes
    if missing := -codes.shape[1] % GROUP_MULTIPLE:
        codes = functional.pad(codes, (0, missing))
    # Four codes at a time, as they are multiplied.
    quads = codes.contiguous().view(torch.int32)
    quads = quads[:, 0::2] | quads[:, 1::2] << 4 if weight.levels else quads ^ -0x7F7F7F80
    return [*header, codes.new_zeros(len(header[0]), padding), _by_panel(quads).flatten(1)]


def _by_panel(table: Tensor) -> Tensor:
    """From [outputs, columns] to the bytes of [panels, columns, 16 outputs]."""
    if missing := -len(table) % PANEL_OUTPUTS:
        table = functional.pad(table, (0, 0, 0, missing))
    return table.unflatten(0, (-1, PANEL_OUTPUTS)).transpose(1, 2).contiguous().view(torch.int8)

"""Puts quantized weights into the layouts of csrc/integer/layout.h and csrc/float8/layout.h.

Each function returns the pieces of a packed matrix. They are int8 [panels, bytes], and are to be
joined along the bytes.
"""

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.integers import GROUP_MULTIPLE, IntegerWeight
from backend_plugin.core.quantized import Grouping
from backend_plugin.core.small_floats import Float4Weight, Float8Weight
from backend_plugin.core.superblocks import SixBitWeight, SuperblockWeight

# This is kPanelOutputs in csrc/linear/problem.h.
PANEL_OUTPUTS = 16
_CACHE_LINE_BYTES = 64
# This is 0x80808080 as an int32. XOR with it adds 128 to each of four signed bytes.
_SIGN_BITS = -0x7F7F7F80
# The kernels decode an E4M3 code as its value divided by this; see csrc/simd/float8.h.
_FLOAT8_DIVISOR = 256


def pack_integers(weight: IntegerWeight) -> list[Tensor]:
    codes = weight.codes
    if missing := -codes.shape[1] % GROUP_MULTIPLE:
        codes = functional.pad(codes, (0, missing))
    # The kernel multiplies four codes at a time, so they move through the transpose as one int32.
    quads = codes.contiguous().view(torch.int32)
    quads = quads[:, 0::2] | quads[:, 1::2] << 4 if weight.levels else quads ^ _SIGN_BITS
    groups = [_by_panel(part) for part in (weight.group_scales, weight.zeros) if part is not None]
    return _integer_panels(weight.scales, [torch.cat(groups, 2)] if groups else [], quads)


def pack_float4(weight: Float4Weight) -> list[Tensor]:
    # The kernel's levels are twice the codes' values.
    is_float8 = weight.format.grouping is Grouping.FLOAT8_SCALES
    scales = weight.scales * (_FLOAT8_DIVISOR if is_float8 else 1) / 2
    groups = _by_panel(weight.group_scales.view(torch.int8))
    return _integer_panels(scales, [groups], _nibble_quads(weight.codes))


def pack_superblocks(weight: SuperblockWeight) -> list[Tensor]:
    return _superblock_panels(weight, _nibble_quads(weight.codes))


def pack_six_bits(weight: SixBitWeight) -> list[Tensor]:
    *first, last = weight.codes.contiguous().view(torch.int32).unflatten(1, (-1, 4)).unbind(2)
    lines = [quad | (last >> 2 * index & 0x03030303) << 6 for index, quad in enumerate(first)]
    return _superblock_panels(weight, torch.stack(lines, 2).flatten(1))


def pack_float8(weight: Float8Weight) -> list[Tensor]:
    codes = weight.codes.view(torch.int8)
    if missing := -codes.shape[1] % weight.group_size:
        codes = functional.pad(codes, (0, missing))
    scales = _by_panel(weight.scales * _FLOAT8_DIVISOR)
    pairs = _by_panel(codes.contiguous().view(torch.int16))
    return [torch.cat([scales, pairs.view(*scales.shape[:2], -1)], 2).flatten(1)]


def _superblock_panels(weight: SuperblockWeight | SixBitWeight, quads: Tensor) -> list[Tensor]:
    tables = [_by_panel(table.flatten(1)) for table in (weight.multiples, weight.factors)]
    return _integer_panels(torch.ones(weight.shape[0], dtype=torch.float32), tables, quads)


def _integer_panels(scales: Tensor, tables: list[Tensor], quads: Tensor) -> list[Tensor]:
    header = [part.flatten(1) for part in (_by_panel(scales[:, None]), *tables)]
    padding = -sum(part.shape[1] for part in header) % _CACHE_LINE_BYTES
    return [*header, header[0].new_zeros(len(header[0]), padding), _by_panel(quads).flatten(1)]


def _nibble_quads(codes: Tensor) -> Tensor:
    """Reorder each eight 4-bit codes from 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7, as one int32."""
    words = codes.contiguous().view(torch.int32)
    # Swap the two middle bytes of the word, and then the two middle codes of each half.
    for distance, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        difference = (words >> distance).bitwise_xor_(words).bitwise_and_(mask)
        words = (difference << distance).bitwise_xor_(difference).bitwise_xor_(words)
    return words


def _by_panel(table: Tensor) -> Tensor:
    """Rearrange [outputs, columns] as [panels, columns, 16 outputs], and return its bytes."""
    if missing := -len(table) % PANEL_OUTPUTS:
        table = functional.pad(table, (0, 0, 0, missing))
    return table.unflatten(0, (-1, PANEL_OUTPUTS)).transpose(1, 2).contiguous().view(torch.int8)

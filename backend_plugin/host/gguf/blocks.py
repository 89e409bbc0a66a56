"""Decodes GGUF's blocks. Each function takes uint8 [outputs, bytes], a row of blocks per output."""

from collections.abc import Callable
from functools import partial

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.integers import GROUP_MULTIPLE, IntegerWeight
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.core.superblocks import SixBitWeight, SuperblockWeight

Rows = NDArray[np.uint8]

FLOAT_TYPES = ("F32", "F16", "BF16")


def block_sizes(type_name: str) -> tuple[int, int]:
    """The values in a block, and its bytes."""
    return GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]


def as_floats(rows: Rows, type_name: str) -> Tensor:
    """Raises NotImplementedError for a type that the `gguf` package cannot decode."""
    with np.errstate(invalid="ignore", over="ignore"):
        return torch.from_numpy(gguf.dequantize(rows, GGMLQuantizationType[type_name]))


def has_finite_scales(rows: Rows, type_name: str) -> bool:
    """For the types in `EXACT_TYPES`."""
    return bool(_halves(_blocks(rows, type_name), type_name).isfinite().all())


def _evenly_spaced(type_name: str, rows: Rows, dtype: torch.dtype) -> QuantizedWeight:
    blocks = _blocks(rows, type_name)
    bits, codes = 8, blocks[..., 2:]
    if type_name == "Q4_0":
        # The low bits of a block's bytes are its first 16 codes, and the high bits are the rest.
        bits, codes = 4, torch.cat([codes & 15, codes >> 4], 2) - 8
    values, scales = codes.flatten(1).view(torch.int8), _halves(blocks, type_name)[..., 0]
    return IntegerWeight.evenly_spaced(dtype, bits, values, scales, None, GROUP_MULTIPLE)


def _superblocks(rows: Rows, dtype: torch.dtype) -> QuantizedWeight:
    blocks = _blocks(rows, "Q4_K")
    pairs = gguf.quants.Q4_K.get_scale_min(blocks[..., 4:16].reshape(-1, 12).numpy())
    multiples = torch.from_numpy(np.stack(pairs, 2)).view(torch.int8).view(len(rows), -1, 2)
    # Each 32 bytes hold one group in their low bits, and the next group in their high bits.
    even, odd = blocks[..., 16:].unflatten(2, (4, 16, 2)).unbind(4)
    codes = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], 3)
    return SuperblockWeight(dtype, codes.flatten(1), multiples, _halves(blocks, "Q4_K"))


def _six_bits(rows: Rows, dtype: torch.dtype) -> QuantizedWeight:
    blocks = _blocks(rows, "Q6_K")
    # Each half of a block has 64 bytes of low four bits, and 32 bytes of high two bits. A byte
    # serves codes that lie 64 or 32 apart, from its lowest bits up.
    low, high = blocks[..., :128].unflatten(2, (2, 64)), blocks[..., 128:192].unflatten(2, (2, 32))
    codes = torch.cat([low & 15, low >> 4], 3)
    codes |= torch.cat([(high >> shift & 3) << 4 for shift in (0, 2, 4, 6)], 3)
    multiples = blocks[..., 192:208].flatten(1).view(torch.int8)
    return SixBitWeight(dtype, codes.flatten(1), multiples, _halves(blocks, "Q6_K")[..., 0])


def _blocks(rows: Rows, type_name: str) -> Tensor:
    return torch.from_numpy(rows).unflatten(1, (-1, block_sizes(type_name)[1]))


def _halves(blocks: Tensor, type_name: str) -> Tensor:
    return blocks[..., FLOAT16_BYTES[type_name]].contiguous().view(torch.float16)


# The types for which there is a kernel, so that they keep their values.
EXACT_TYPES: dict[str, Callable[[Rows, torch.dtype], QuantizedWeight]] = {
    "Q8_0": partial(_evenly_spaced, "Q8_0"),
    "Q4_0": partial(_evenly_spaced, "Q4_0"),
    "Q4_K": _superblocks,
    "Q6_K": _six_bits,
}
# Where a block has its float16 scales.
FLOAT16_BYTES = {"Q8_0": slice(2), "Q4_0": slice(2), "Q4_K": slice(4), "Q6_K": slice(208, 210)}
# What a weight takes once it is packed. Any other type is rounded to `ROUNDED_BITS`.
PACKED_BITS = {"Q8_0": 8.5, "Q4_0": 4.5, "Q4_K": 4.625, "Q6_K": 6.5625}
ROUNDED_BITS = 8.25

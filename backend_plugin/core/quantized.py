"""The type in which a device is given a quantized weight, for linear layers and experts alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

import torch
from torch import Tensor


class Encoding(Enum):
    """What the stored code of one weight is."""

    INT8 = auto()  # a signed 8-bit integer
    INT6 = auto()  # a signed 6-bit integer
    INT4 = auto()  # a 4-bit index into `WeightFormat.levels`
    UINT4 = auto()  # an unsigned 4-bit integer
    FLOAT8 = auto()  # an E4M3 float, with a float32 scale for each group
    FLOAT4 = auto()  # an E2M1 float


class Grouping(IntEnum):
    """What is stored for each group of inputs. csrc/integer/layout.h has the same values."""

    NONE = 0
    INT8_SCALES = 1
    FLOAT16_SCALES = 2
    FLOAT16_SCALES_AND_ZEROS = 3
    POWERS_OF_TWO = 4
    FLOAT8_SCALES = 5
    SCALES_AND_MINIMUMS = 6
    SUPERBLOCK_SCALES = 7


@dataclass(frozen=True)
class WeightFormat:
    """All that a kernel must know about a quantized weight, apart from its shape and values."""

    encoding: Encoding
    grouping: Grouping
    group_size: int  # the number of inputs that share a scale
    levels: Sequence[int] = ()  # the value of each 4-bit code


class QuantizedWeight(ABC):
    """One matrix, unpacked from whichever layout its checkpoint had.

    Each family of encodings has a subclass that holds its tensors. A device that has a kernel for
    the `format` packs those tensors in its own layout, and any other device can use `dense()`.
    """

    dtype: torch.dtype  # of the activations, and of the floats that the weight stands for

    @property
    @abstractmethod
    def format(self) -> WeightFormat: ...

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """The matrix is [outputs, inputs]."""

    @abstractmethod
    def dense(self) -> Tensor:
        """Dequantize the weight to `dtype`. This defines the values that a kernel must use."""


def spread_groups(per_group: Tensor, group_size: int, inputs: int) -> Tensor:
    """Repeat a table of [outputs, groups] to float32 [outputs, inputs]."""
    return per_group.float().repeat_interleave(group_size, 1)[:, :inputs]


def split_nibbles(pairs: Tensor) -> Tensor:
    """Unpack rows of uint8 to twice as many 4-bit codes, the low bits of each byte first."""
    return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)

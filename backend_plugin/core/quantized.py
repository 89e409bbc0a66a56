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
    INT4 = auto()  # a 4-bit index into `WeightFormat.levels`


class Grouping(IntEnum):
    """What is stored for each group of inputs. csrc/integer/layout.h has the same values."""

    NONE = 0
    INT8_SCALES = 1
    FLOAT16_SCALES = 2
    FLOAT16_SCALES_AND_ZEROS = 3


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

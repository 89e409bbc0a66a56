"""Builds the `format` argument of the C++ ops, which csrc/linear/format.h defines."""

import ctypes
from enum import IntEnum

import torch
from torch import Tensor

from backend_plugin.core.quantized import WeightFormat


class FormatTag(IntEnum):
    """The layouts that the C++ kernels read."""

    PLAIN = 0
    COMPACT = 1
    INT8 = 2
    INT4 = 3
    FLOAT8 = 4
    INT6 = 5


class _WeightFormat(ctypes.Structure):
    _fields_ = (
        ("tag", ctypes.c_int32),
        ("grouping", ctypes.c_int32),
        ("group_size", ctypes.c_int32),
        ("levels", ctypes.c_int8 * 16),
    )


def format_argument(tag: FormatTag, quantized: WeightFormat | None = None) -> Tensor:
    """The bytes of the C++ struct. A weight of floats has no `quantized` format."""
    fields = _WeightFormat(tag=tag)
    if quantized is not None:
        fields.grouping, fields.group_size = quantized.grouping, quantized.group_size
        fields.levels = tuple(quantized.levels)
    return torch.frombuffer(bytearray(fields), dtype=torch.int8).clone()

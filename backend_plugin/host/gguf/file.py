"""Reads a GGUF file's header with the `gguf` package, and its tensors a few rows at a time."""

import math
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import DTypeLike, NDArray

from backend_plugin.core.errors import PluginError, UnsupportedError

# Gemma 4 has 262,144 tokens and twice as many merges.
MOST_ARRAY_ITEMS = 2**21
_MOST_DIMENSIONS = 4
_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class TensorPlace(NamedTuple):
    """Where a tensor is. It survives a round trip through JSON, as a list."""

    type: str  # such as Q4_K
    shape: list[int]  # in torch's order
    part: int  # the file's index, in a model that is split
    offset: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorPlace]

    def own_keys(self) -> dict[str, Any]:
        """The keys that start with the architecture's name, without it."""
        prefix = f"{self.metadata.get('general.architecture')}."
        return {k.removeprefix(prefix): x for k, x in self.metadata.items() if k.startswith(prefix)}


def read_header(path: Path) -> Header:
    """If the model is split into several files, `path` may be any of them."""
    parts = parts_of(path)
    headers = [_read_part(part, index) for index, part in enumerate(parts)]
    metadata = headers[0].metadata
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise PluginError(
            f"{path} is one of {count} parts of a model. Put all of them in one folder, with their "
            "original names, which end like -00001-of-00002.gguf."
        )
    return Header(metadata, {name: x for header in headers for name, x in header.tensors.items()})


def parts_of(path: Path) -> list[Path]:
    if not (match := _PART_NAME.fullmatch(path.name)):
        return [path]
    numbers = range(1, max(int(match[2]), 1) + 1)
    return [path.with_name(f"{match[1]}-{number:05}-of-{match[2]}.gguf") for number in numbers]


def read_rows(path: Path, place: TensorPlace, rows: range) -> NDArray[np.uint8]:
    """The bytes of some rows. A tensor of three dimensions has one matrix's rows after another's.

    The file is not mapped, because its pages would count towards the process's memory.
    """
    size = _row_bytes(place)
    offset = place.offset + rows.start * size
    return np.fromfile(path, np.uint8, len(rows) * size, offset=offset).reshape(len(rows), size)


def _row_bytes(place: TensorPlace) -> int:
    values, size = GGML_QUANT_SIZES[GGMLQuantizationType[place.type]]
    return place.shape[-1] // values * size


def _read_part(path: Path, index: int) -> Header:
    try:
        reader = _CheckedReader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except OSError as error:
        raise PluginError(f"Cannot read the GGUF file {path}: {error.strerror}.") from error
    except (KeyError, ValueError) as error:
        raise PluginError(
            f"{path} is damaged, or is not a GGUF file: {error}. Download it again."
        ) from error
    if reader.endianess is not gguf.GGUFEndian.LITTLE:
        raise UnsupportedError(f"the big-endian file {path}", "Use a little-endian one.")
    tensors = {
        x.name: TensorPlace(x.tensor_type.name, x.shape[::-1].tolist(), index, x.data_offset)
        for x in reader.tensors
    }
    return Header(metadata, tensors)


class _CheckedReader(gguf.GGUFReader):
    """The package's reader trusts every count, and would loop for ever on a damaged one."""

    def _get(
        self,
        offset: int,
        dtype: DTypeLike,
        count: int = 1,
        override_order: Literal["I", "S", "<"] | None = None,
    ) -> NDArray[Any]:
        """This is also several times faster than slicing the map, which a vocabulary notices."""
        item = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if offset + item.itemsize * int(count) > len(self.data):
            raise ValueError("it ends within its header")
        return np.frombuffer(self.data, item, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        # An enum is slow to compare with numpy's integers.
        raw_type = int(raw_type)
        if raw_type == GGUFValueType.ARRAY:
            if self._get(orig_offs, np.uint32)[0] == GGUFValueType.ARRAY.value:
                raise ValueError("it has nested arrays")
            if (count := self._get(orig_offs + 4, np.uint64)[0]) > MOST_ARRAY_ITEMS:
                raise ValueError(f"an array has {count} items, and the limit is {MOST_ARRAY_ITEMS}")
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        known = {member.value: member for member in GGMLQuantizationType}
        for field in fields:
            *_, sizes, (number,), (offset,) = (part.tolist() for part in field.parts)
            if number not in known:
                raise UnsupportedError(
                    f"the GGUF type number {number}, which the tensor {field.name} has",
                    "Upgrade the gguf package, or use a file of another type, such as Q4_K_M.",
                )
            values, size = GGML_QUANT_SIZES[known[number]]
            if not 0 < len(sizes) <= _MOST_DIMENSIONS or not all(sizes) or sizes[0] % values:
                raise ValueError(f"its tensor {field.name} has an impossible shape")
            if int(start_offs) + offset + math.prod(sizes) // values * size > len(self.data):
                raise ValueError(f"it ends within its tensor {field.name}")
        super()._build_tensors(int(start_offs), fields)

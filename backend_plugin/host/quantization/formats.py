"""How each checkpoint format stores one linear layer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Stored(NamedTuple):
    """One tensor of the checkpoint. Its dims tell vLLM's loaders how to shard and fuse it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    output_dim: int | None = None
    input_dim: int | None = None
    packed_dim: int | None = None  # the dimension along which each int32 holds several codes


class Unpacked(NamedTuple):
    values: Tensor  # signed, int8 [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None  # signed, int8 [outputs, groups]


@dataclass(frozen=True)
class Format(ABC):
    """A checkpoint's layout of a layer. Unlike a `WeightFormat`, it never reaches a device."""

    bits: int
    group_size: int  # 0 where an output has one scale
    # Whether a `g_idx` tensor may put any input in any group, which is called activation order.
    reorders: bool = field(default=False, kw_only=True)

    @abstractmethod
    def stored(self, parts: Sequence[int], inputs: int) -> dict[str, Stored]:
        """The layer's tensors by name. `parts` has the outputs of each layer fused into it."""

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor], parts: Sequence[int], inputs: int) -> Unpacked:
        pass

    @property
    def may_have_zeros(self) -> bool:
        return True

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits

    def _words(self, codes: int) -> int:
        return -(-codes // self.codes_per_word)

    def _per_group(
        self, outputs: int, inputs: int, output_dim: int, *, packed: bool = False
    ) -> Stored:
        """Describe a tensor with an entry for each group: float32 scales, or packed zero points."""
        groups = -(-inputs // self.group_size) if self.group_size else 1
        size = self._words(outputs) if packed else outputs
        return Stored(
            (groups, size) if output_dim else (size, groups),
            torch.int32 if packed else torch.float32,
            output_dim,
            1 - output_dim if self.group_size else None,
            output_dim if packed else None,
        )

    def _signed(self, words: Tensor) -> Tensor:
        """Unpack each row's codes, lowest bits first, and subtract the middle code from them."""
        codes = words.contiguous().view(torch.uint8)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        return (codes - 2 ** (self.bits - 1)).view(torch.int8)


@dataclass(frozen=True)
class Gptq(Format):
    zeros_less_one: bool  # Version 1 of the format stores each zero point minus one.
    symmetric: bool = False

    @property
    def may_have_zeros(self) -> bool:
        return not self.symmetric

    @property
    def middle_zeros(self) -> int:
        """A word of `qzeros` whose zero points are all 2 ** (bits - 1), as a signed int32."""
        word = self._ones * (2 ** (self.bits - 1) - self.zeros_less_one)
        return word - 2**32 if word >= 2**31 else word

    @property
    def _ones(self) -> int:
        return 0x11111111 if self.bits == 4 else 0x01010101

    def stored(self, parts: Sequence[int], inputs: int) -> dict[str, Stored]:
        outputs = sum(parts)
        return {
            "qweight": Stored((self._words(inputs), outputs), torch.int32, 1, 0, packed_dim=0),
            "qzeros": self._per_group(outputs, inputs, 1, packed=True),
            "scales": self._per_group(outputs, inputs, 1),
        }

    def unpack(self, tensors: Mapping[str, Tensor], parts: Sequence[int], inputs: int) -> Unpacked:
        values = self._signed(tensors["qweight"].T)[:, :inputs]
        # The tools subtract the ones from whole int32 words, so a zero point of 0 has borrowed from
        # its neighbour. Adding to whole words undoes that.
        zeros = self._signed(tensors["qzeros"] + self._ones * self.zeros_less_one)
        return Unpacked(values, tensors["scales"].T, zeros.T[: sum(parts)])


@dataclass(frozen=True)
class Awq(Format):
    def stored(self, parts: Sequence[int], inputs: int) -> dict[str, Stored]:
        outputs = sum(parts)
        return {
            "qweight": Stored((inputs, self._words(outputs)), torch.int32, 1, 0, packed_dim=1),
            "qzeros": self._per_group(outputs, inputs, 1, packed=True),
            "scales": self._per_group(outputs, inputs, 1),
        }

    def unpack(self, tensors: Mapping[str, Tensor], parts: Sequence[int], inputs: int) -> Unpacked:
        # A word holds its four even outputs, and then its four odd ones.
        values, zeros = (
            self._signed(tensors[name]).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)
            for name in ("qweight", "qzeros")
        )
        return Unpacked(values, tensors["scales"].T, zeros)


@dataclass(frozen=True)
class CompressedTensors(Format):
    packed: bool  # "pack-quantized", or else "int-quantized": a byte for each weight
    has_zeros: bool
    one_scale: bool  # whether the whole layer has a single scale
    # The names of the static activation scales. They must load, but we compute our own.
    unused: tuple[str, ...]

    @property
    def may_have_zeros(self) -> bool:
        return self.has_zeros

    def stored(self, parts: Sequence[int], inputs: int) -> dict[str, Stored]:
        outputs, per_part = sum(parts), Stored((len(parts),), torch.float32)
        scales = per_part if self.one_scale else self._per_group(outputs, inputs, 0)
        tensors = {"weight_scale": scales, **dict.fromkeys(self.unused, per_part)}
        if not self.packed:
            return {**tensors, "weight": Stored((outputs, inputs), torch.int8, 0, 1)}
        if self.has_zeros:
            tensors["weight_zero_point"] = self._per_group(outputs, inputs, 0, packed=True)
        weight = Stored((outputs, self._words(inputs)), torch.int32, 0, 1, packed_dim=1)
        return {**tensors, "weight_packed": weight, "weight_shape": Stored((2,), torch.int64)}

    def unpack(self, tensors: Mapping[str, Tensor], parts: Sequence[int], inputs: int) -> Unpacked:
        scales, zeros = tensors["weight_scale"], None
        if self.one_scale:
            scales = scales.repeat_interleave(torch.tensor(parts, device=scales.device))[:, None]
        if not self.packed:
            return Unpacked(tensors["weight"], scales, None)
        if self.has_zeros:
            zeros = self._signed(tensors["weight_zero_point"].T).T[: sum(parts)]
        return Unpacked(self._signed(tensors["weight_packed"])[:, :inputs], scales, zeros)

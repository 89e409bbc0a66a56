"""How a checkpoint stores one linear layer, and the formats for integers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.quantized import QuantizedWeight, split_nibbles

# Each output of a packed weight has a float32 scale.
SCALE_BYTES = 4


class Stored(NamedTuple):
    """One tensor of the checkpoint. Its dims tell vLLM's loaders how to shard and fuse it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    output_dim: int | None = None
    input_dim: int | None = None
    packed_dim: int | None = None  # the dimension along which each int32 holds several codes
    is_blocked: bool = False  # whether several outputs share each row


class Unpacked(NamedTuple):
    """A layer's tensors with a row for each output, so that rows can be joined or reordered."""

    values: Tensor  # for integers, signed: int8 [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None  # signed, int8 [outputs, groups]
    row_scales: Tensor | None = None  # [outputs], in a format that has two levels of scales


@dataclass(frozen=True)
class Format(ABC):
    """A checkpoint's layout of a layer. Unlike a `WeightFormat`, it never reaches a device."""

    bits: int
    group_size: int  # 0 where an output has one scale
    # Whether a `g_idx` tensor may put any input in any group, which is called activation order.
    reorders: bool = field(default=False, kw_only=True)
    rounds_inputs: bool = field(default=False, kw_only=True)  # as in `IntegerWeight`

    @abstractmethod
    def stored(self, parts: Sequence[int], inputs: int) -> dict[str, Stored]:
        """The layer's tensors by name. `parts` has the outputs of each layer fused into it."""

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor], parts: Sequence[int], inputs: int) -> Unpacked:
        pass

    def weight(
        self, dtype: torch.dtype, unpacked: Unpacked, *, keep_zeros: bool = False
    ) -> QuantizedWeight:
        values, scales, zeros, _ = unpacked
        weight = IntegerWeight.evenly_spaced(
            dtype, self.bits, values, scales, zeros, self.group_size, keep_zeros=keep_zeros
        )
        return replace(weight, rounds_inputs=self.rounds_inputs)

    def flaw(self, kind: str, tensor: Tensor) -> str | None:
        """What is wrong with the values of one of the `stored` tensors, if anything."""
        if tensor.is_floating_point() and not tensor.float().isfinite().all():
            return "holds a scale that is infinite or not a number"
        return None

    def row_bytes(self, inputs: int) -> int:
        """The packed size of one output. A group has a float16 scale, and perhaps a zero point."""
        groups = -(-inputs // (self.group_size or inputs))
        return inputs * self.bits // 8 + groups * (2 + self.may_have_zeros) + SCALE_BYTES

    @property
    def may_have_zeros(self) -> bool:
        return True

    @property
    def input_multiple(self) -> int:
        """Even a layer that is not split must have a multiple of this many inputs."""
        return 1

    @property
    def output_multiple(self) -> int:
        """A layer can be cut, or fused with another, only after a multiple of this many outputs."""
        return 1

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

    @staticmethod
    def _for_each_output(per_part: Tensor, parts: Sequence[int]) -> Tensor:
        return per_part.repeat_interleave(torch.tensor(parts, device=per_part.device))

    def _signed(self, words: Tensor) -> Tensor:
        """Unpack each row's codes, lowest bits first, and subtract the middle code from them."""
        codes = words.contiguous().view(torch.uint8)
        if self.bits == 4:
            codes = split_nibbles(codes)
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

    @property
    def may_have_zeros(self) -> bool:
        return self.has_zeros

    def flaw(self, kind: str, tensor: Tensor) -> str | None:
        """The shape of 4-bit weights that are stored a byte each cannot show their width."""
        if kind == "weight" and self.bits == 4 and (tensor.min() < -8 or tensor.max() > 7):
            return "holds values of more than 4 bits, but num_bits is 4"
        return super().flaw(kind, tensor)

    def stored(self, parts: Sequence[int], inputs: int) -> dict[str, Stored]:
        outputs, per_part = sum(parts), Stored((len(parts),), torch.float32)
        scales = per_part if self.one_scale else self._per_group(outputs, inputs, 0)
        tensors = {"weight_scale": scales}
        if not self.packed:
            return {**tensors, "weight": Stored((outputs, inputs), torch.int8, 0, 1)}
        if self.has_zeros:
            tensors["weight_zero_point"] = self._per_group(outputs, inputs, 0, packed=True)
        weight = Stored((outputs, self._words(inputs)), torch.int32, 0, 1, packed_dim=1)
        return {**tensors, "weight_packed": weight, "weight_shape": Stored((2,), torch.int64)}

    def unpack(self, tensors: Mapping[str, Tensor], parts: Sequence[int], inputs: int) -> Unpacked:
        scales, zeros = tensors["weight_scale"], None
        if self.one_scale:
            scales = self._for_each_output(scales, parts)[:, None]
        if not self.packed:
            return Unpacked(tensors["weight"], scales, None)
        if self.has_zeros:
            zeros = self._signed(tensors["weight_zero_point"].T).T[: sum(parts)]
        return Unpacked(self._signed(tensors["weight_packed"])[:, :inputs], scales, zeros)

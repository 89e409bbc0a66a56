"""Linear layers with quantized weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.log import warn_once
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.core.small_floats import Float8Weight
from backend_plugin.devices.hpu.fallback import note_dequantized
from backend_plugin.devices.hpu.trials import Support, try_ops
from backend_plugin.devices.hpu.vendor import Bridge
from backend_plugin.devices.hpu.weights import (
    Float8Matrix,
    FourBitMatrix,
    GroupedFloat8Matrix,
    moved,
)
from backend_plugin.devices.reference import linear as reference


@dataclass(frozen=True)
class _QuantizedLinear:
    matrix: FourBitMatrix | Float8Matrix | GroupedFloat8Matrix
    bias: Tensor | None

    def weight(self, bridge: Bridge) -> Tensor:
        """Floats, as [outputs, inputs]."""
        floats = self.matrix.widen(bridge)
        return floats.T if isinstance(self.matrix, FourBitMatrix) else floats


class LinearOps(reference.LinearOps):
    device: torch.device
    bridge: Bridge

    @cached_property
    def support(self) -> Support:
        """The trials take the card, so they wait until someone needs their results."""
        return try_ops(self.bridge, self.device)

    def quantize(self, weight: Tensor, bits: int) -> IntegerWeight:
        return super().quantize(weight.cpu(), bits)

    def prepare_quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None) -> Any:
        weight = moved(weight, "cpu")
        matrix: Tensor | FourBitMatrix | Float8Matrix | GroupedFloat8Matrix
        if isinstance(weight, Float8Weight) and self.support.float8 and Float8Matrix.fits(weight):
            matrix = Float8Matrix.pack(weight, self.support.largest_float8)
        else:
            matrix = self.pack_for_widening(weight)
        if isinstance(matrix, Tensor):
            return self.prepare_linear(matrix.to(self.device), bias)
        return _QuantizedLinear(moved(matrix, self.device), bias)

    def pack_for_widening(
        self, weight: QuantizedWeight
    ) -> FourBitMatrix | GroupedFloat8Matrix | Tensor:
        """A form that each pass turns into floats or, if there is none, the floats themselves."""
        obstacle: str | None = f"weights of the format {weight.format.encoding.name}"
        if isinstance(weight, IntegerWeight):
            obstacle = FourBitMatrix.obstacle(weight)
            if obstacle is None and self.support.four_bits:
                return FourBitMatrix.pack(weight)
            obstacle = obstacle or "4-bit weights, since convert_from_uint4 failed its trial"
        elif isinstance(weight, Float8Weight):
            if self.support.float8:
                warn_once(
                    "fp8_gemm_v2 is not used for FP8 experts, or for FP8 weights with scales by "
                    "block. They stay in 8 bits, and each pass dequantizes them in plain torch."
                )
                return GroupedFloat8Matrix.pack(weight, self.support.largest_float8)
            obstacle = "FP8 weights, since the FP8 ops failed their trial"
        note_dequantized(str(obstacle))
        return weight.dense()

    def linear(self, x: Tensor, prepared: Any) -> Tensor:
        if not isinstance(prepared, _QuantizedLinear):
            return super().linear(x, prepared)
        if isinstance(prepared.matrix, Float8Matrix):
            return prepared.matrix.multiply(self.bridge, x, prepared.bias)
        return functional.linear(x, prepared.weight(self.bridge), prepared.bias)

    def weight_rows(self, prepared: Any, indices: Tensor) -> Tensor:
        if not isinstance(prepared, _QuantizedLinear):
            return super().weight_rows(prepared, indices)
        return functional.embedding(indices, prepared.weight(self.bridge))

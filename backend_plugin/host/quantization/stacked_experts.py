"""gpt-oss's experts: one tensor holds a projection of all of them, and they have biases."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from backend_plugin.host.quantization.experts import CheckpointExperts, ExpertFormats, Projection
from backend_plugin.host.quantization.formats import Format


class StackedExperts(CheckpointExperts):
    """The rows of the gate and up projections alternate, so the two are a single part."""

    def __init__(self, layer: RoutedExperts, stored: Format) -> None:
        super().__init__(layer, ExpertFormats(stored, stored), interleaved=True)

    def _add_parameters(
        self, layer: RoutedExperts, stem: str, projection: Projection, outputs: int, inputs: int
    ) -> None:
        def add(kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> nn.Parameter:
            parameter = nn.Parameter(torch.empty(self.count, 1, *shape, dtype=dtype), False)
            vars(parameter).update(weight_loader=_Loader(projection.format, kind))
            layer.register_parameter(f"{stem}_{kind}", parameter)
            return parameter

        for kind, stored in projection.format.stored(
            [projection.outputs], projection.inputs
        ).items():
            projection.tensors[kind] = add(kind, stored.shape, stored.dtype)
        projection.bias = add("bias", (projection.outputs,), layer.params_dtype)


@dataclass(frozen=True)
class _Loader:
    """The model has already cut out this rank's share. vLLM's own loader would pad a small one."""

    format: Format
    kind: str

    def __call__(self, param: nn.Parameter, loaded_weight: Tensor, **_: object) -> None:
        if self.kind != "bias" and (flaw := self.format.flaw(self.kind, loaded_weight)):
            raise RuntimeError(f"it {flaw}")
        param.data[:, 0].copy_(loaded_weight)

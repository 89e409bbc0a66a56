"""What our configs for all quantized checkpoints share."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from backend_plugin.core.device import FLOATING_DTYPES
from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.host.cache.layers import DRAFT_PREFIX
from backend_plugin.host.quantization.expert_rules import formats_of_experts
from backend_plugin.host.quantization.experts import CheckpointExperts, StoresExperts
from backend_plugin.host.quantization.fields import ROUND_INSTEAD
from backend_plugin.host.quantization.formats import Format
from backend_plugin.host.quantization.layer_names import LayerNames
from backend_plugin.host.quantization.method import CheckpointMethod, HeadMethod


class OnOurKernels(StoresExperts):
    """A mixin that comes before one of vLLM's configs among the base classes."""

    names: LayerNames

    def format_of(self, layer: nn.Module, prefix: str) -> Format | None:
        """How the checkpoint stores the layer, or None if it stores floats."""
        raise NotImplementedError

    def projection_formats(self, prefix: str) -> Callable[[str], Format | None]:
        """Like `format_of`, for each projection of the experts in the layer called `prefix`."""
        raise NotImplementedError

    def create_experts(self, layer: RoutedExperts) -> CheckpointExperts | None:
        prefix = layer.layer_name.removeprefix(f"{DRAFT_PREFIX}.")
        formats = formats_of_experts(layer, prefix, self.names, self.projection_formats(prefix))
        return formats and CheckpointExperts(layer, formats)

    def fixed_zeros(self, layer_name: str) -> int | None:
        """The int32 that replaces every element of a layer's `qzeros`, or None to keep them.

        `layer_name` is the layer's name in the checkpoint.
        """
        return None

    def translate(
        self, weights: Iterable[tuple[str, Tensor]], parameters: Collection[str]
    ) -> Iterable[tuple[str, Tensor]]:
        """The checkpoint's tensors, under the names and in the form that its `Format` expects.

        `parameters` has the names of the model's own.
        """
        return weights

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOATING_DTYPES)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        # We put this prefix on a draft model's layers, so its checkpoint does not have it.
        prefix = prefix.removeprefix(f"{DRAFT_PREFIX}.")
        if isinstance(layer, VocabParallelEmbedding) and (found := self.format_of(layer, prefix)):
            if (
                isinstance(layer, ParallelLMHead)
                and found.output_multiple == 1
                and not found.reorders
            ):
                return HeadMethod(found, prefix)
            raise UnsupportedError(f"a checkpoint whose {prefix} is quantized", ROUND_INSTEAD)
        if not isinstance(layer, LinearBase):
            return None  # Our method for experts calls `create_experts` itself.
        # Routers are not linear layers in transformers, so a config need not exclude them.
        if isinstance(layer, GateLinear) and self.names.holds_floats(prefix):
            return UnquantizedLinearMethod()
        found = self.format_of(layer, prefix)
        return CheckpointMethod(found, prefix) if found else UnquantizedLinearMethod()


def as_object(config: Any, name: str) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise PluginError(f"The checkpoint's {name} must be a JSON object.")
    return config

"""Laguna's checkpoints keep the routing bias among the experts' tensors, where vLLM skips it."""

from collections.abc import Iterable, Iterator
from functools import cache

from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from backend_plugin.host.layers.base import substitute

_BIAS = "e_score_correction_bias"


class ExpertsWithRoutingBias(RoutedExperts):
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        loaded = []

        def without_bias() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if name == _BIAS and self.e_score_correction_bias is not None:
                    default_weight_loader(self.e_score_correction_bias, tensor)
                    loaded.append(name)
                else:
                    yield name, tensor

        yield from super().load_weights(without_bias())
        yield from loaded


@cache
def register_laguna() -> None:
    substitute(RoutedExperts, ExpertsWithRoutingBias)

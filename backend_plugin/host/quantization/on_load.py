"""`--quantization int8` and `int4`. Each layer loads as floats, and is then rounded."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from backend_plugin.core.device import FLOATING_DTYPES

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase


class RoundOnLoad(QuantizationConfig):
    """The config of both options. Models give none to layers that must stay exact, like routers."""

    bits: ClassVar[int]

    def get_name(self) -> Any:
        return f"int{self.bits}"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOATING_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RoundOnLoad":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        # Only workers need these, and every process imports this module.
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class RoundToInt8(RoundOnLoad):
    bits = 8


class RoundToInt4(RoundOnLoad):
    bits = 4


ROUNDINGS = {"int8": RoundToInt8, "int4": RoundToInt4}


def register_roundings() -> None:
    for name, config in ROUNDINGS.items():
        register_quantization_config(name)(config)


def head_bits_on_load(model: "ModelConfig") -> int | None:
    """The output layer keeps 8 bits even under int4, as its errors go straight into the logits."""
    return 8 if model.quantization in ROUNDINGS else None


def bits_on_load(layer: "LinearBase | RoutedExperts") -> int | None:
    """The bits to which the layer is rounded as it is packed, or None if it stays as it is."""
    config = layer.quant_config
    # A classifier's head is a few rows, and their errors would go straight into the scores.
    is_classifier = getattr(layer, "prefix", "").rpartition(".")[2] == "score"
    return config.bits if isinstance(config, RoundOnLoad) and not is_classifier else None


def bits_of_outputs(layer: "LinearBase") -> list[tuple[int, int]]:
    """The runs of a rounded layer's outputs, each as its length and its bits.

    Attention's values keep 8 bits. They are a small share of the weights, but in 4 bits they cause
    almost a third of SmolLM2-1.7B's whole error.
    """
    from vllm.model_executor.layers.linear import QKVParallelLinear

    outputs, bits = len(layer.weight), bits_on_load(layer)
    assert bits is not None
    if bits == 8 or not isinstance(layer, QKVParallelLinear):
        return [(outputs, bits)]
    queries_and_keys = sum(layer.output_partition_sizes[:2])
    return [(queries_and_keys, bits), (outputs - queries_and_keys, 8)]

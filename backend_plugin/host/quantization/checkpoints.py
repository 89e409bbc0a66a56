"""GPTQ, AWQ and compressed-tensors. vLLM's configs say which layers are quantized, and how."""

from functools import cache
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from backend_plugin.core.device import FLOATING_DTYPES
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.cache_layers import DRAFT_PREFIX
from backend_plugin.host.quantization.formats import Awq, CompressedTensors, Format, Gptq
from backend_plugin.host.quantization.method import CheckpointMethod

_ROUND_INSTEAD = "Serve the unquantized checkpoint with --quantization int8 or int4."


class OnOurKernels:
    """Mixed in before one of vLLM's configs."""

    def format_of(self, layer: Any, prefix: str) -> Format | None:
        """None for a layer that is stored as floats."""
        raise NotImplementedError

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOATING_DTYPES)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        prefix = prefix.removeprefix(f"{DRAFT_PREFIX}.")  # which its checkpoint does not know
        if isinstance(layer, RoutedExperts):
            raise UnsupportedError("a quantized checkpoint with experts", _ROUND_INSTEAD)
        if isinstance(layer, VocabParallelEmbedding) and self.format_of(layer, prefix):
            raise UnsupportedError(f"a checkpoint whose {prefix} is quantized", _ROUND_INSTEAD)
        if not isinstance(layer, LinearBase):
            return None
        found = self.format_of(layer, prefix)
        return CheckpointMethod(found, prefix) if found else UnquantizedLinearMethod()


class GptqConfig(OnOurKernels, AutoGPTQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        if config.get("desc_act") and config.get("group_size") != -1:
            raise UnsupportedError("a GPTQ checkpoint with desc_act", _ROUND_INSTEAD)
        if (kind := _gptq_kind(config)) not in ("gptq", "gptq_v2"):
            raise UnsupportedError(f"a GPTQ checkpoint in the {kind} format", _ROUND_INSTEAD)
        if config.get("bits") not in (4, 8):
            raise UnsupportedError(f"{config.get('bits')}-bit weights", _ROUND_INSTEAD)
        # vLLM refuses zero points, which we always read.
        rules = {key: {**rule, "sym": True} for key, rule in (config.get("dynamic") or {}).items()}
        return super().from_config({**config, "sym": True, "dynamic": rules})

    def format_of(self, layer: Any, prefix: str) -> Format | None:
        def with_overrides(own: Any) -> Gptq:
            first_version = _gptq_kind(self.full_config) == "gptq"
            return Gptq(own.weight_bits, max(own.group_size, 0), first_version)

        found = get_linear_quant_method(self, layer, prefix, with_overrides)
        return found if isinstance(found, Gptq) else None


class AwqConfig(OnOurKernels, AutoAWQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        kind = str(config.get("version") or "gemm").lower()
        if kind != "gemm" or not config.get("zero_point"):
            raise UnsupportedError(
                f"an AWQ checkpoint of version {kind} with zero_point {config.get('zero_point')}",
                "Use one of version gemm, with zero points.",
            )
        return super().from_config(config)

    def format_of(self, layer: Any, prefix: str) -> Format | None:
        skipped, fused = self.modules_to_not_convert, self.packed_modules_mapping
        if not (isinstance(layer, LinearBase) or self.lm_head_quantized):
            return None
        if is_layer_skipped(prefix, skipped, fused, match_mode="substring"):
            return None
        return Awq(self.weight_bits, max(self.group_size, 0))


class CompressedConfig(OnOurKernels, CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        for field in ("kv_cache_scheme", "transform_config"):
            if config.get(field):
                raise UnsupportedError(f"a checkpoint with a {field}", _ROUND_INSTEAD)
        return super().from_config(config)

    def format_of(self, layer: Any, prefix: str) -> Format | None:
        scheme = self.get_scheme_dict(layer, prefix)
        if not scheme or (weights := scheme["weights"]) is None:
            return None
        kind, strategy, rows = scheme["format"], weights.strategy, scheme["input_activations"]
        packed = kind == "pack-quantized"
        if not (
            weights.type == "int"
            and (packed or (kind == "int-quantized" and weights.symmetric))
            and (strategy in ("channel", "group") or (strategy == "tensor" and weights.symmetric))
        ):
            raise UnsupportedError(
                f"{kind} weights of {weights.num_bits}-bit {weights.type}, "
                f"{'symmetric' if weights.symmetric else 'asymmetric'} and scaled by {strategy}",
                _ROUND_INSTEAD,
            )
        if weights.actorder in ("group", "dynamic"):
            raise UnsupportedError("a checkpoint with actorder group", _ROUND_INSTEAD)
        unused: tuple[str, ...] = ()
        if rows is not None and not rows.dynamic:
            unused = ("input_scale",) if rows.symmetric else ("input_scale", "input_zero_point")
        group_size = weights.group_size if strategy == "group" else 0
        return CompressedTensors(
            weights.num_bits,
            group_size,
            packed,
            not weights.symmetric,
            strategy == "tensor",
            unused,
        )


def _gptq_kind(config: dict[str, Any]) -> str:
    return config.get("checkpoint_format") or config.get("format") or "gptq"


@cache
def register_checkpoint_formats() -> None:
    register_quantization_config("auto_gptq")(GptqConfig)
    register_quantization_config("auto_awq")(AwqConfig)
    register_quantization_config("compressed-tensors")(CompressedConfig)

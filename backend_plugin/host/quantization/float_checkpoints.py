"""Our configs for FP8, ModelOpt and gpt-oss's MXFP4 checkpoints."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config, ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata

from backend_plugin.host.quantization.base import OnOurKernels, as_object
from backend_plugin.host.quantization.experts import CheckpointExperts
from backend_plugin.host.quantization.fields import GPT_OSS_NAME
from backend_plugin.host.quantization.float_fields import check_mxfp4, read_fp8, read_modelopt
from backend_plugin.host.quantization.float_formats import Float8, Mxfp4
from backend_plugin.host.quantization.formats import Format
from backend_plugin.host.quantization.layer_names import LayerNames
from backend_plugin.host.quantization.stacked_experts import StackedExperts


class WithOneFormat(OnOurKernels):
    """All quantized layers have the same format, and the checkpoint's tensors show which they are.

    The config's list of exceptions decides only where the tensors are not known, because each tool
    matches that list with a layer's name in its own way.
    """

    format: Format
    packed_modules_mapping: dict[str, list[str]]

    def is_excepted(self, prefix: str) -> bool:
        raise NotImplementedError

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.names = LayerNames(get_safetensors_params_metadata(model_name, revision=revision))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.names.rename(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)  # type: ignore[misc]

    def format_of(self, layer: nn.Module, prefix: str) -> Format | None:
        last = prefix.rpartition(".")[2]
        parts = [prefix.removesuffix(last) + x for x in self.packed_modules_mapping.get(last, ())]
        if any(map(self.names.is_quantized, (prefix, *parts))):
            return self.format
        if any(map(self.names.holds_floats, (prefix, *parts))) or not isinstance(layer, LinearBase):
            return None
        return None if self.is_excepted(prefix) else self.format

    def projection_formats(self, prefix: str) -> Callable[[str], Format | None]:
        is_quantized = self.names.experts_in(prefix) or not self.is_excepted(prefix)
        return lambda name: self.format if is_quantized else None


class Float8Config(WithOneFormat, Fp8Config):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        found, skipped = read_fp8(as_object(config, "quantization_config"))
        own = cls(True, "dynamic", skipped, config.get("weight_block_size"))
        own.format, own.names = found, LayerNames()
        return own

    def is_excepted(self, prefix: str) -> bool:
        return is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping)


class _ModelOpt(WithOneFormat):
    is_layer_excluded: Callable[[str], bool]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        found, skipped = read_modelopt(as_object(config, "quantization_config"))
        if isinstance(found, Float8):
            own: Any = ModelOptFloat8Config("FP8", True, None, skipped)
        else:
            own = ModelOptFloat4Config("NVFP4", True, None, skipped)
        own.format, own.names = found, LayerNames()
        return own

    def is_excepted(self, prefix: str) -> bool:
        return self.is_layer_excluded(prefix)


class ModelOptFloat8Config(_ModelOpt, ModelOptFp8Config):
    pass


class ModelOptFloat4Config(_ModelOpt, ModelOptNvFp4Config):
    pass


class GptOssConfig(OnOurKernels, GptOssMxfp4Config):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        check_mxfp4(as_object(config, "quantization_config"))
        own = cls()
        own.names = LayerNames()
        return own

    def format_of(self, layer: nn.Module, prefix: str) -> Format | None:
        return None

    def create_experts(self, layer: RoutedExperts) -> CheckpointExperts:
        return StackedExperts(layer, Mxfp4(codes_name="weight"))


@cache
def register_float_formats() -> None:
    register_quantization_config("fp8")(Float8Config)
    register_quantization_config("modelopt")(ModelOptFloat8Config)
    register_quantization_config("modelopt_fp4")(ModelOptFloat4Config)
    register_quantization_config(GPT_OSS_NAME)(GptOssConfig)

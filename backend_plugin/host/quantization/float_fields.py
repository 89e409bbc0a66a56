"""The fields of the configs of FP8, ModelOpt and MXFP4 checkpoints."""

from collections.abc import Mapping
from typing import Any

from backend_plugin.core.small_floats import NVFP4_GROUP
from backend_plugin.host.quantization.fields import (
    BLOCK,
    HARMLESS,
    MAPPING,
    NAMES,
    OFF,
    Field,
    field_problems,
    one_of,
    refuse_problems,
)
from backend_plugin.host.quantization.float_formats import Float8, Nvfp4
from backend_plugin.host.quantization.formats import Format

_FP8_FIELDS = {
    "activation_scheme": HARMLESS,  # We do not quantize the activations of these weights.
    "fmt": Field(one_of("e4m3")),
    "ignored_layers": NAMES,
    "modules_to_not_convert": NAMES,
    "quant_method": Field(one_of("fp8")),
    # With ue8m0 the scales are powers of two, which load like any others.
    "scale_fmt": Field(one_of("float", "ue8m0")),
    "weight_block_size": BLOCK,
    **dict.fromkeys(("expert_dtype", "store_dtype"), Field(one_of("fp8"))),
    # These are about activations, the KV cache, or how transformers would run the model.
    **dict.fromkeys(("act_per_tensor", "dequantize", "kv_cache_scheme"), HARMLESS),
    "weight_per_tensor": HARMLESS,  # The shapes of the scales are checked as they load.
}

_MODELOPT_NVFP4 = Nvfp4(codes_name="weight", global_name="weight_scale_2", divides=False)
_MODELOPT_FORMATS: dict[str, Format] = {
    "fp8": Float8(0, block_outputs=0),
    "fp8_per_channel_per_token": Float8(0, flat_scales=True),
    "nvfp4": _MODELOPT_NVFP4,
    "w4a16_nvfp4": _MODELOPT_NVFP4,
}
_MODELOPT_FIELDS = {
    "exclude_modules": NAMES,
    "group_size": HARMLESS,  # It is checked for NVFP4, and means nothing for FP8.
    "ignore": NAMES,
    "quant_algo": Field(one_of(*_MODELOPT_FORMATS)),
    **dict.fromkeys(("has_zero_point", "pre_quant_scale", "weight_scale_encoding"), OFF),
    # The KV cache is rounded only if the user asks for that.
    **dict.fromkeys(("kv_cache_quant_algo", "kv_cache_scheme"), HARMLESS),
    # `config_groups` says again what `quant_algo` does, in the words of compressed-tensors.
    **dict.fromkeys(("config_groups", "producer", "quant_method"), HARMLESS),
    "quantization": MAPPING,  # In hf_quant_config.json, this holds the other fields.
}

_MXFP4_FIELDS = {
    # The tensors' names show that only the experts are quantized.
    **dict.fromkeys(("dequantize", "modules_to_not_convert", "quant_method"), HARMLESS),
}


def read_fp8(config: Mapping[str, Any]) -> tuple[Format, list[str]]:
    """The format of the quantized layers, and the names of the others."""
    refuse_problems("FP8", list(field_problems(config, _FP8_FIELDS)))
    skipped = config.get("ignored_layers") or config.get("modules_to_not_convert") or []
    if block := config.get("weight_block_size"):
        return Float8(block[1], block[0], "weight_scale_inv"), skipped
    return Float8(0, block_outputs=0), skipped


def read_modelopt(config: Mapping[str, Any]) -> tuple[Format, list[str]]:
    """The format of the quantized layers, and wildcards for the names of the others."""
    problems, fields = list(field_problems(config, _MODELOPT_FIELDS)), config
    if isinstance(config.get("quantization"), dict):
        fields = config["quantization"]
        problems += field_problems(fields, _MODELOPT_FIELDS, "quantization.")
    if fields.get("quant_algo") is None:
        problems.append("no quant_algo")
    found = _MODELOPT_FORMATS.get(str(fields.get("quant_algo")).lower())
    if isinstance(found, Nvfp4) and fields.get("group_size") not in (None, NVFP4_GROUP):
        problems.append(f"a group_size other than {NVFP4_GROUP}")
    refuse_problems("ModelOpt", problems)
    assert found is not None
    return found, fields.get("ignore") or fields.get("exclude_modules") or []


def check_mxfp4(config: Mapping[str, Any]) -> None:
    refuse_problems("MXFP4", list(field_problems(config, _MXFP4_FIELDS)))

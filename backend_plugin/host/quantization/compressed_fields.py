"""The fields of a compressed-tensors config."""

from collections.abc import Iterator, Mapping
from typing import Any

from backend_plugin.core.small_floats import MXFP4_GROUP, NVFP4_GROUP
from backend_plugin.host.quantization.fields import (
    BITS,
    BLOCK,
    FLAG,
    GROUP_SIZE,
    HARMLESS,
    MAPPING,
    NAMES,
    OFF,
    Field,
    field_problems,
    given_fields,
    is_names,
    one_of,
    pattern_problems,
    refuse_problems,
    shown,
)

_FLOATS = ("float16", "bfloat16", "float32")


def _exactly(number: int) -> Field:
    return Field(lambda value: type(value) is int and value == number)


_CONFIG_FIELDS = {
    "config_groups": MAPPING,
    "format": Field(lambda value: isinstance(value, str)),  # Each group is checked against it.
    "ignore": NAMES,
    "quant_method": Field(one_of("compressed-tensors", "compressed_tensors")),
    # The sparsity format `dense` stores pruned weights as plain zeros, so it loads as usual.
    "sparsity_config": Field(
        lambda value: not value or (isinstance(value, dict) and value.get("format") == "dense")
    ),
    **dict.fromkeys(("moe_sparsity_config", "transform_config"), OFF),
    "kv_cache_scheme": HARMLESS,  # The KV cache is rounded only if the user asks for that.
    # These are the library's own records. What the tensors hold is checked as they load.
    **dict.fromkeys(("global_compression_ratio", "quantization_status", "version"), HARMLESS),
    # AutoRound signs the checkpoints that it exports.
    "provider": HARMLESS,
    # These say how transformers would run the model.
    **dict.fromkeys(("dequantize", "run_compressed", "use_optimized_inference"), HARMLESS),
    # vLLM adds these.
    **dict.fromkeys(("total_num_heads", "total_num_kv_heads"), HARMLESS),
}
_GROUP_FIELDS = {
    "format": HARMLESS,  # It is checked together with the weights.
    "input_activations": MAPPING,
    "output_activations": OFF,
    "targets": NAMES,
    "weights": MAPPING,
}
_INTEGER_FIELDS = {
    # "weight" and "static" reorder only while calibrating.
    "actorder": Field(
        lambda value: value is False or one_of("weight", "static")(value) or reorders(value),
        "{name} {value}",
    ),
    "block_structure": OFF,
    "dynamic": OFF,
    "group_size": GROUP_SIZE,
    "num_bits": BITS,
    "scale_dtype": Field(one_of(*_FLOATS, *(f"torch.{name}" for name in _FLOATS))),
    "strategy": Field(one_of("tensor", "channel", "group")),
    "symmetric": FLAG,
    "type": Field(one_of("int")),
    **dict.fromkeys(("observer", "observer_kwargs", "zp_dtype"), HARMLESS),
}
_FLOAT_FIELDS = {
    **_INTEGER_FIELDS,
    "actorder": Field(lambda value: value is False or one_of("weight", "static")(value)),
    "symmetric": Field(lambda value: value is True),
    "type": Field(one_of("float")),
}
_FLOAT8_FIELDS = {
    **_FLOAT_FIELDS,
    "block_structure": BLOCK,
    "num_bits": _exactly(8),
    "strategy": Field(one_of("tensor", "channel", "group", "block")),
}


def _float4_fields(strategy: str, group_size: int, scale_dtype: str) -> dict[str, Field]:
    return _FLOAT_FIELDS | {
        "group_size": _exactly(group_size),
        "num_bits": _exactly(4),
        "scale_dtype": Field(one_of(scale_dtype, f"torch.{scale_dtype}")),
        "strategy": Field(one_of(strategy)),
    }


# The fields of the weights in each format that runs.
_WEIGHT_FIELDS = {
    "int-quantized": _INTEGER_FIELDS,
    "pack-quantized": _INTEGER_FIELDS,
    "float-quantized": _FLOAT8_FIELDS,
    "naive-quantized": _FLOAT8_FIELDS,
    "mxfp4-pack-quantized": _float4_fields("group", MXFP4_GROUP, "uint8"),
    "nvfp4-pack-quantized": _float4_fields("tensor_group", NVFP4_GROUP, "float8_e4m3fn"),
}
# We quantize activations in our own way, or not at all.
_INPUT_FIELDS = dict.fromkeys(_INTEGER_FIELDS, HARMLESS)


def reorders(actorder: Any) -> bool:
    """Whether the layers have a `weight_g_idx`. The library has had three names for that."""
    return actorder is True or one_of("group", "dynamic")(actorder)


def read_compressed(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config, with only the fields that vLLM needs to match layers with their schemes."""
    problems = list(field_problems(config, _CONFIG_FIELDS))
    problems += _target_problems(config.get("ignore"), "ignore")
    groups, kept = config.get("config_groups"), {}
    for name, group in groups.items() if isinstance(groups, dict) else ():
        path = f"config_groups.{shown(name)}"
        if not isinstance(group, dict):
            problems.append(f"{path} set to {shown(group)}")
        elif not _is_for_attention(group):
            kept[name] = {"format": config.get("format"), **given_fields(group)}
            problems += _group_problems(kept[name], path)
    refuse_problems("compressed-tensors", problems)
    for group in kept.values():
        for part in {"weights", "input_activations"} & set(group):
            group[part] = given_fields(group[part])
    ignored = config.get("ignore") or []
    return {"config_groups": kept, "format": config.get("format"), "ignore": ignored}


def _is_for_attention(group: Mapping[str, Any]) -> bool:
    """Such a group has scales for rounding queries, keys and values, which we keep exact."""
    targets = group.get("targets")
    return (
        isinstance(targets, list)
        and len(targets) == 1
        and str(targets[0]).endswith("Attention")
        and not group.get("weights")
    )


def _group_problems(group: Mapping[str, Any], path: str) -> Iterator[str]:
    yield from field_problems(group, _GROUP_FIELDS, f"{path}.")
    yield from (f"no {path}.{name}" for name in ("targets", "weights") if name not in group)
    yield from _target_problems(group.get("targets"), f"{path}.targets")
    if isinstance(rows := group.get("input_activations"), dict):
        yield from field_problems(rows, _INPUT_FIELDS, f"{path}.input_activations.")
    if (known := _WEIGHT_FIELDS.get(kind := str(group["format"]))) is None:
        yield f"weights in the {shown(kind)} format (format of {path})"
        known = _INTEGER_FIELDS
    if isinstance(weights := group.get("weights"), dict):
        yield from field_problems(weights, known, f"{path}.weights.")
        if known is not _INTEGER_FIELDS:
            # The library's defaults for these describe 8-bit integers.
            needed = {"type"} if known is _FLOAT8_FIELDS else {"type", "num_bits", "strategy"}
            yield from (f"no {path}.weights.{x}" for x in sorted(needed - {*given_fields(weights)}))
        strategy = weights.get("strategy") or (weights.get("group_size") is None and "tensor")
        has_zeros = weights.get("symmetric") in (False, 0)
        if has_zeros and (kind == "int-quantized" or one_of("tensor")(strategy)):
            yield f"{path}.weights.symmetric set to False, for unpacked or per-tensor weights"


def _target_problems(targets: Any, path: str) -> Iterator[str]:
    if is_names(targets):
        patterns = [name.removeprefix("re:") for name in targets if name.startswith("re:")]
        yield from pattern_problems(patterns, path)

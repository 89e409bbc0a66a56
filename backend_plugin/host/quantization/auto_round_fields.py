"""The fields of AutoRound's own config. Its tensors are laid out as GPTQ's or AWQ's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from backend_plugin.host.quantization.fields import (
    BITS,
    HARMLESS,
    MAPPING,
    Field,
    field_problems,
    given_fields,
    is_names,
    layer_matcher,
    one_of,
    pattern_problems,
    refuse_problems,
    shown,
)
from backend_plugin.host.quantization.gptq_fields import LAYER_FIELDS, Scheme, Settings

AWQ_PACKING = "auto_round:auto_awq"
# This is the default. It alone stores each zero point minus one.
_GPTQ_V1_PACKING = "auto_round:auto_gptq"
_PACKINGS = (_GPTQ_V1_PACKING, AWQ_PACKING, "auto_round", "auto_round:gptqmodel")

_FIELDS = {
    **LAYER_FIELDS,
    "quant_method": Field(one_of("auto-round", "inc")),
    "packing_format": Field(lambda value: value in _PACKINGS, "weights in the {value} format"),
    "extra_config": MAPPING,
    "block_name_to_quantize": Field(lambda value: isinstance(value, str) or is_names(value)),
    # These choose a kernel, or record how the weights were rounded.
    **dict.fromkeys(("backend", "disable_opt_rtn", "enable_alg_ext", "model_free"), HARMLESS),
}
# A key of `extra_config` with any other character is a regular expression.
_PLAIN_NAME = re.compile(r"[\w.]+")


def read_auto_round(
    config: Mapping[str, Any], side_file: Mapping[str, Any] | None = None
) -> Settings:
    """`side_file` is a quantization_config.json that lies beside a config.json with `config`."""
    fields = {**given_fields(side_file or {}), **given_fields(config)}
    problems = list(field_problems(fields, _FIELDS))
    problems += [f"no {name}" for name in ("bits", "group_size") if name not in fields]
    extra = fields.get("extra_config")
    rules = extra if isinstance(extra, dict) else {}
    patterns = [key for key in rules if not _PLAIN_NAME.fullmatch(key)]
    problems += pattern_problems(patterns, "extra_config")
    for key, rule in rules.items():
        problems += _rule_problems(rule, f"extra_config.{shown(key)}")
    if not problems:
        problems += _packing_problems(fields, rules)
    refuse_problems("AutoRound", problems)

    default = Scheme(fields["bits"], max(fields["group_size"], 0), bool(fields.get("sym", True)))
    settings = Settings(default, (), fields.get("packing_format") in (None, _GPTQ_V1_PACKING))
    schemes = {key: _scheme(given_fields(rule), default) for key, rule in rules.items()}
    searches = tuple((layer_matcher(key).search, schemes.pop(key)) for key in patterns)
    return replace(settings, rules=searches, named=schemes)


def quantized_blocks(config: Mapping[str, Any]) -> list[str]:
    """The modules outside of which nothing is quantized. An empty list sets no limit."""
    blocks = config.get("block_name_to_quantize") or []
    return [name.strip() for name in (blocks.split(",") if isinstance(blocks, str) else blocks)]


def _is_floats(rule: Mapping[str, Any]) -> bool:
    return rule.get("bits") in (16, 32)


def _scheme(rule: Mapping[str, Any], default: Scheme) -> Scheme | None:
    if _is_floats(rule):
        return None
    size = max(rule.get("group_size", default.group_size), 0)
    return Scheme(rule.get("bits", default.bits), size, bool(rule.get("sym", default.symmetric)))


def _rule_problems(rule: Any, path: str) -> Iterator[str]:
    if not isinstance(rule, dict):
        yield f"{path} set to {shown(rule)}"
    elif not _is_floats(rule):
        yield from field_problems(rule, LAYER_FIELDS, f"{path}.")


def _packing_problems(fields: Mapping[str, Any], rules: Mapping[str, Any]) -> Iterator[str]:
    packing = fields.get("packing_format")
    for key, rule in {"": fields, **rules}.items():
        path = key and f"extra_config.{shown(key)}."
        if _is_floats(rule):
            continue
        if packing == AWQ_PACKING and rule.get("bits") == 8:
            yield BITS.complaint.format(value=8, name=f"{path}bits") + " in AWQ's layout"
        # Early releases stored zero points in either way, depending on their kernel.
        if packing is None and rule.get("sym") in (False, 0):
            yield f"zero points ({path}sym) but no packing_format"
        if rule.get("desc_act"):
            yield f"{path}desc_act"

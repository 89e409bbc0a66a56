"""The fields of GPTQ and AWQ configs, which the same tools write under much the same names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from backend_plugin.host.quantization.fields import (
    BITS,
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
    layer_matcher,
    one_of,
    pattern_problems,
    refuse_problems,
    shown,
)
from backend_plugin.host.quantization.layer_names import runs_of

# These record how the weights were chosen, or pick a kernel of the tool's own. None changes what
# a stored tensor means. GPTQModel's `v2` is a way of calibrating, unrelated to the gptq_v2 format.
_HARMLESS_BY_TOOL = {
    "AutoGPTQ": """
        awq_gemm_checkpoint damp_percent model_file_base_name model_name_or_path true_sequential""",
    "GPTQModel": """
        act_group_aware auto_forward_data_parallel calibration_data_device compute_device_filter
        damp_auto_increment dense_vram_strategy dense_vram_strategy_devices device fail_safe
        failsafe fallback foem gc_mode gptaq gptaq_alpha gptaq_memory_device hessian
        hessian_chunk_bytes hessian_chunk_size hessian_use_bfloat16_staging hyb_act
        lm_head_low_gpu_mem_usage meta mock_quantization moe moe_vram_strategy
        moe_vram_strategy_devices mse offload_to_disk offload_to_disk_path pack_impl
        parallel_packing runtime_format scale_search_chunked_activations smooth smoother v2 v2_alpha
        v2_memory_device vram_strategy wait_for_submodule_finalizers""",
    "transformers and Optimum": """
        batch_size block_name_to_quantize cache_block_outputs dataset disable_exllama
        disable_exllamav2 do_fuse exllama_config fuse_max_seq_len max_input_length model_seqlen
        module_name_preceding_first_block modules_to_fuse pad_token_id tokenizer use_cuda_fp16
        use_exllama""",
    "AutoRound": """
        act_data_type act_dynamic act_group_size act_sym amp autoround_version enable_minmax_tuning
        enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters
        low_gpu_mem_usage lr minmax_lr n_samples nsamples provider quant_block_list scale_dtype
        seqlen static_attention_granularity static_kv_granularity supported_types
        to_quant_block_names train_bs use_quant_input""",
}

# What a rule in `dynamic` may set for some layers, as the config does for all.
LAYER_FIELDS = {
    **dict.fromkeys(" ".join(_HARMLESS_BY_TOOL.values()).split(), HARMLESS),
    "bits": BITS,
    "group_size": GROUP_SIZE,
    "sym": FLAG,
    "desc_act": FLAG,
    "static_groups": FLAG,
    "pack_dtype": Field(one_of("int32", "torch.int32")),
    "data_type": Field(one_of("int", "int_sym", "int_asym")),
    "act_bits": HARMLESS,  # We quantize activations in our own way, whatever a checkpoint says.
    # Each of these needs a computation or a layout that we lack.
    **dict.fromkeys(("adapter", "is_marlin_format"), OFF),
    **dict.fromkeys(("hadamard_config", "rotation", "rotation_config", "rotation_configs"), OFF),
    **dict.fromkeys(("static_attention_dtype", "static_kv_dtype"), OFF),
    **dict.fromkeys(("super_bits", "super_group_size"), OFF),
}
_BITS_NAMES = ("bits", "w_bit", "wbits")
_GROUP_SIZE_NAMES = ("group_size", "q_group_size")
_FORMAT_NAMES = ("checkpoint_format", "format", "version")
_SHARED_FIELDS = {
    **LAYER_FIELDS,
    **dict.fromkeys(_BITS_NAMES, BITS),
    **dict.fromkeys(_GROUP_SIZE_NAMES, GROUP_SIZE),
    "backend": Field(lambda value: not one_of("llm-awq")(value)),  # All others name kernels.
    "dynamic": MAPPING,
    "lm_head": FLAG,
    "modules_in_block_to_quantize": Field(
        lambda value: isinstance(value, list)
        and all(isinstance(item, str) or is_names(item) for item in value)
    ),
    "modules_to_not_convert": NAMES,
    # AWQ's gemm layout always stores zero points. Where this is false, they are the middle code.
    "zero_point": FLAG,
}
_GPTQ_FIELDS = {
    **_SHARED_FIELDS,
    **dict.fromkeys(("quant_method", "method"), Field(one_of("gptq", "auto_gptq", "gptq_marlin"))),
    **dict.fromkeys(
        _FORMAT_NAMES, Field(one_of("gptq", "gptq_v2"), "weights in the {value} format ({name})")
    ),
}
_AWQ_FIELDS = {
    **_SHARED_FIELDS,
    **dict.fromkeys(("quant_method", "method"), Field(one_of("awq", "auto_awq", "awq_marlin"))),
    **dict.fromkeys(_FORMAT_NAMES, Field(one_of("gemm"), "{name} {value}")),
    **dict.fromkeys(_BITS_NAMES, Field(lambda bits: BITS.accepts(bits) and bits == 4, BITS[1])),
}


class Scheme(NamedTuple):
    bits: int
    group_size: int  # 0 where an output has one scale
    symmetric: bool
    reorders: bool = False  # whether the layer is in activation order


@dataclass(frozen=True)
class Settings:
    """All that a GPTQ, AWQ or AutoRound config says about the stored tensors."""

    default: Scheme
    # The first pattern that matches a layer's name decides. None leaves the layer in floats.
    rules: tuple[tuple[Callable[[str], Any], Scheme | None], ...]
    zeros_less_one: bool
    # These come before the patterns. A key is a layer's name, or some consecutive parts of it.
    named: Mapping[str, Scheme | None] = field(default_factory=dict)
    # Each of thousands of experts is looked up several times, under several names.
    _found: dict[str, tuple[Any, Scheme | None] | None] = field(default_factory=dict, compare=False)

    def schemes(self, *namings: Sequence[str]) -> list[Scheme | None]:
        """The scheme of each of the checkpoint's layers that vLLM has fused into one.

        Each naming gives every part a name. The first naming that any rule matches decides.
        """
        for names in namings:
            if any(found := [self._rule_for(name) for name in names]):
                break
        return [rule[1] if rule else self.default for rule in found]

    def _rule_for(self, name: str) -> tuple[Any, Scheme | None] | None:
        if name not in self._found:
            keys = [key for key in runs_of(name) if key in self.named] if self.named else []
            matching = (rule for rule in self.rules if rule[0](name))
            self._found[name] = (keys[0], self.named[keys[0]]) if keys else next(matching, None)
        return self._found[name]


def read_gptq(config: Mapping[str, Any], side_file: Mapping[str, Any] | None = None) -> Settings:
    """`side_file` is a quantize_config.json that lies beside a config.json with `config`."""
    fields, problems = _merged(config, side_file or {}, _GPTQ_FIELDS)
    claims = [bool(x["sym"]) for x in (config, side_file or {}) if x.get("sym") is not None]
    if "zero_point" in fields:
        claims.append(not fields["zero_point"])
    if len(set(claims)) > 1:
        problems.append("values of sym and zero_point that contradict each other")
    # Without `sym` or `zero_point`, we read the stored zero points, as the tools' own kernels do.
    fields["sym"] = any(claims)
    versions = {
        str(source[name]).lower()
        for source in (config, side_file or {})
        for name in _FORMAT_NAMES
        if isinstance(source.get(name), str)
    }
    # The two versions differ only in how they store zero points.
    if versions >= {"gptq", "gptq_v2"} and not all(x["sym"] for x in _layer_settings(fields)):
        problems.append("both gptq and gptq_v2 as its checkpoint_format or format")
    refuse_problems("GPTQ", problems)
    return _settings(fields, zeros_less_one="gptq_v2" not in versions)


def read_awq(config: Mapping[str, Any], side_file: Mapping[str, Any] | None = None) -> Settings:
    fields, problems = _merged(config, side_file or {}, _AWQ_FIELDS)
    for pattern, rule in _rules(fields):
        if rule and rule.get("bits") == 8:
            problems.append(f"8-bit weights (dynamic.{shown(pattern)}.bits)")
    if any(map(_reorders, _layer_settings(fields))):
        problems.append("desc_act")
    refuse_problems("AWQ", problems)
    return _settings(fields, zeros_less_one=False)


def _merged(
    config: Mapping[str, Any], side_file: Mapping[str, Any], known: Mapping[str, Field]
) -> tuple[dict[str, Any], list[str]]:
    """The fields under their usual names, and their problems. config.json wins, as in vLLM."""
    fields = {**given_fields(side_file), **given_fields(config)}
    problems = list(field_problems(fields, known))
    for names in (_BITS_NAMES, _GROUP_SIZE_NAMES):
        own = [config[name] for name in names if config.get(name) is not None]
        values = own or [fields[name] for name in names if name in fields]
        if not values:
            problems.append(f"no {names[0]}")
        elif any(value != values[0] for value in values):
            problems.append(f"different values for {' and '.join(names)}")
        fields[names[0]] = values[0] if values else None
    patterns = [pattern for pattern, _ in _rules(fields)]
    problems += pattern_problems([_expression(pattern) for pattern in patterns], "dynamic")
    for pattern in patterns:
        rule, path = fields["dynamic"][pattern], f"dynamic.{shown(pattern)}"
        if isinstance(rule, dict):
            problems += field_problems(_rule(pattern, rule) or {}, LAYER_FIELDS, f"{path}.")
        elif not pattern.startswith("-:"):
            problems.append(f"{path} set to {shown(rule)}")
    return fields, problems


def _reorders(layer: Mapping[str, Any]) -> bool:
    """With static groups, or one group in a row, activation order only affects calibration."""
    is_grouped = layer["group_size"] != -1
    return bool(layer.get("desc_act")) and is_grouped and not layer.get("static_groups")


def _rules(fields: Mapping[str, Any]) -> list[tuple[str, dict[str, Any] | None]]:
    dynamic = fields.get("dynamic")
    rules = dynamic.items() if isinstance(dynamic, dict) else ()
    return [(pattern, _rule(pattern, rule)) for pattern, rule in rules]


def _rule(pattern: str, rule: Any) -> dict[str, Any] | None:
    """None for a rule that leaves its layers in floats."""
    return given_fields(rule) if isinstance(rule, dict) and not pattern.startswith("-:") else None


def _layer_settings(fields: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    names = ("bits", "group_size", "sym", "desc_act", "static_groups")
    own = {name: fields.get(name) for name in names}
    yield own
    yield from ({**own, **rule} for _, rule in _rules(fields) if rule is not None)


def _expression(pattern: str) -> str:
    return pattern[2:] if pattern.startswith(("+:", "-:")) else pattern


def _settings(fields: Mapping[str, Any], *, zeros_less_one: bool) -> Settings:
    def scheme(rule: Mapping[str, Any]) -> Scheme:
        bits, size, sym = (rule.get(x, fields.get(x)) for x in ("bits", "group_size", "sym"))
        return Scheme(bits, max(size, 0), bool(sym), _reorders({**fields, **rule}))

    rules = tuple(
        (layer_matcher(_expression(pattern)).match, None if rule is None else scheme(rule))
        for pattern, rule in _rules(fields)
    )
    return Settings(scheme({}), rules, zeros_less_one)

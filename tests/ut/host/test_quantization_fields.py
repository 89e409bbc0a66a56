"""Each field of a quantization config is honoured, known to be harmless, or refused by name."""

import copy
import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from vllm.model_executor.models.utils import WeightsMapper

from backend_plugin.core.errors import PluginError
from backend_plugin.host.quantization import compressed_fields, gptq_fields
from backend_plugin.host.quantization.checkpoints import AutoRoundConfig, AwqConfig, GptqConfig
from backend_plugin.host.quantization.compressed import CompressedConfig
from backend_plugin.host.quantization.gptq_fields import Scheme, read_gptq

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
ROUNDED = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
WEIGHTS = {"num_bits": 4, "strategy": "group", "group_size": 128, "type": "int", "symmetric": True}


def compressed(weights=None, group=None, **fields):
    scheme = {"targets": ["Linear"], "weights": {**WEIGHTS, **(weights or {})}, **(group or {})}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["lm_head", "re:.*gate$"],
        "config_groups": {"group_0": scheme},
        **fields,
    }


AUTO_ROUND = {
    "amp": True, "autoround_version": "0.4.5", "batch_size": 8, "data_type": "int", "iters": 1000,
    "enable_minmax_tuning": True, "enable_norm_bias_tuning": False, "enable_quanted_input": True,
    "gradient_accumulate_steps": 1, "low_gpu_mem_usage": False, "lr": 0.001, "minmax_lr": 0.001,
    "nsamples": 512, "scale_dtype": "torch.float16", "seqlen": 2048, "provider": "auto-round",
    "to_quant_block_names": [["model.layers.0"]], "dataset": "NeelNanda/pile-10k",
}  # fmt: skip
AS_TOOLS_WRITE_THEM = {
    "AutoGPTQ": (GptqConfig, {
        **GPTQ, "damp_percent": 0.01, "static_groups": False, "true_sequential": True,
        "model_name_or_path": None, "model_file_base_name": "model", "is_marlin_format": False,
    }),
    "GPTQModel 4.0": (GptqConfig, {
        **GPTQ, "hyb_act": False, "lm_head": False, "checkpoint_format": "gptq",
        "pack_dtype": "int32", "meta": {"v2": False},
        "dynamic": {"+:.*mlp": {"v2": True, "v2_alpha": 0.25, "mse": 2.4}},
    }),
    "Optimum": (GptqConfig, {
        **GPTQ, "use_exllama": True, "use_cuda_fp16": False, "exllama_config": {"version": 1},
        "disable_exllama": False, "dataset": ["Some text."], "model_seqlen": 2048,
        "modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]],
    }),
    "AutoRound as GPTQ": (GptqConfig, {**GPTQ, **AUTO_ROUND, "dynamic": {"-:.*gate$": {}}}),
    "AutoRound as AWQ": (AwqConfig, {**AWQ, **AUTO_ROUND, "sym": False}),
    "AutoRound as symmetric AWQ": (AwqConfig, {
        **AWQ, **AUTO_ROUND, "sym": True, "zero_point": False,
    }),
    "AutoRound as compressed-tensors": (CompressedConfig, compressed(provider="auto-round")),
    "AutoAWQ's own file": (AwqConfig, {
        "zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM",
    }),
    "fused AWQ": (AwqConfig, {
        **AWQ, "backend": "autoawq", "do_fuse": False, "fuse_max_seq_len": 512,
        "modules_to_fuse": None, "exllama_config": None, "modules_to_not_convert": ["visual"],
    }),
    "LLM Compressor": (CompressedConfig, compressed(
        {"actorder": "static", "observer": "minmax", "observer_kwargs": {}, "dynamic": False},
        {"input_activations": None, "output_activations": None},
        global_compression_ratio=1.9, quantization_status="frozen", kv_cache_scheme=None,
        sparsity_config={"format": "dense", "targets": ["Linear"]}, transform_config={},
        version="0.12.2",
    )),
}  # fmt: skip


@pytest.mark.parametrize("tool", AS_TOOLS_WRITE_THEM)
def test_what_the_tools_write_is_read(tool):
    kind, config = AS_TOOLS_WRITE_THEM[tool]
    read = kind.from_config(config)
    if kind is CompressedConfig:
        assert read.target_scheme_map["Linear"]["weights"].group_size == 128
    else:
        assert read.settings.default[:2] == (4, 128)


def test_every_field_of_the_installed_libraries_is_known():
    from compressed_tensors import quantization
    from transformers import AwqConfig, GPTQConfig

    for theirs, ours in [
        (inspect.signature(GPTQConfig).parameters, gptq_fields._GPTQ_FIELDS),
        (inspect.signature(AwqConfig).parameters, gptq_fields._AWQ_FIELDS),
        (quantization.QuantizationConfig.model_fields, compressed_fields._CONFIG_FIELDS),
        (quantization.QuantizationScheme.model_fields, compressed_fields._GROUP_FIELDS),
        *(
            (quantization.QuantizationArgs.model_fields, fields)
            for fields in compressed_fields._WEIGHT_FIELDS.values()
        ),
    ]:
        assert set(theirs) - set(ours) <= {"kwargs"}


@pytest.mark.parametrize(
    ("kind", "config", "names"),
    [
        (
            GptqConfig,
            {**GPTQ, "rotation": "hadamard", "pack_dtype": "int16", "shuffle": 1, "sym": "no"},
            ["rotation", "pack_dtype", "unknown field shuffle", "sym set to no"],
        ),
        (
            GptqConfig,
            {**GPTQ, "is_marlin_format": True, "adapter": {"rank": 8}, "w_bit": 8},
            ["is_marlin_format", "adapter", "different values for bits and w_bit"],
        ),
        (
            GptqConfig,
            {**GPTQ, "dynamic": {"a": {"desc_act": True, "bits": 2, "odd": 1}, "(": {}, "b": 3}},
            ["dynamic.a.bits", "dynamic.a.odd", "pattern (", "dynamic.b set to 3"],
        ),
        (
            GptqConfig,
            {**GPTQ, "dynamic": {"(a{9999}){9999}": {}, r"(.|..|.)*\1\d{5}": {}}},
            ["too large", "too long to match"],
        ),
        (GptqConfig, {**GPTQ, "hadamard_config": {"size": 32}, "rotation_config": {"size": 32}},
         ["hadamard_config set to", "rotation_config set to"]),
        (GptqConfig, {"sym": False, "format": "gptq", "checkpoint_format": "gptq_v2"},
         ["no bits", "no group_size", "both gptq and gptq_v2"]),
        (
            AwqConfig,
            {**AWQ, "bits": 8, "format": "gemv", "backend": "llm-awq", "zero_point": "no"},
            ["8-bit weights", "format gemv", "backend", "zero_point"],
        ),
        (AwqConfig, {**AWQ, "desc_act": True}, ["desc_act"]),
        (
            AutoRoundConfig,
            {**ROUNDED, "data_type": "mx_fp", "packing_format": "auto_round:fp8", "odd": 1,
             "extra_config": {"a": {"bits": 2}, "(": {}, "b": 3}},
            ["data_type", "auto_round:fp8", "field odd", "extra_config.a.bits", "pattern (",
             "extra_config.b set to 3"],
        ),
        (AutoRoundConfig, {**ROUNDED, "sym": False}, ["no packing_format"]),
        (AutoRoundConfig, {**ROUNDED, "packing_format": "auto_round:auto_awq", "bits": 8},
         ["8-bit weights (bits) in AWQ's layout"]),
        (
            CompressedConfig,
            compressed(
                {"actorder": "random", "type": "float", "dynamic": True, "odd": 1},
                {"output_activations": {"num_bits": 8}, "format": "marlin-24"},
                sparsity_config={"format": "sparse-bitmask"},
                transform_config={"config_groups": {}},
            ),
            ["actorder random", "weights.type", "weights.dynamic", "weights.odd", "marlin-24",
             "output_activations", "sparsity_config", "transform_config"],
        ),
    ],
)  # fmt: skip
def test_all_problems_are_named_at_once(kind, config, names):
    with pytest.raises(PluginError) as raised:
        kind.from_config(config)
    assert [name for name in names if name not in str(raised.value)] == []


def test_a_file_beside_the_config_adds_to_it_but_may_not_contradict_its_zero_points():
    asymmetric = {**GPTQ, "sym": False}
    assert read_gptq(asymmetric).zeros_less_one
    assert not read_gptq(asymmetric, {"checkpoint_format": "gptq_v2"}).zeros_less_one
    with pytest.raises(PluginError, match=r"values of sym .* contradict"):
        read_gptq(asymmetric, GPTQ)


def test_auto_round_prefers_the_longest_name_to_any_pattern():
    rules = {
        "mlp.*_proj$": {"bits": 8},
        "up_proj": {"group_size": 32},
        "0.mlp.up_proj": {"bits": 16},
    }
    settings = AutoRoundConfig.from_config({**ROUNDED, "extra_config": rules}).settings
    names = ["a.0.mlp.up_proj", "a.10.mlp.up_proj", "a.0.mlp.down_proj", "a.0.attn.q_proj"]
    expected = [None, Scheme(4, 32, True), Scheme(8, 128, True), Scheme(4, 128, True)]
    assert settings.schemes(names) == expected


def test_activation_order_reorders_only_groups_that_are_not_static():
    changes = [{}, {"static_groups": True}, {"group_size": -1}]
    found = [read_gptq({**GPTQ, "desc_act": True, **x}).default.reorders for x in changes]
    assert found == [True, False, False]


def test_rules_match_the_checkpoints_names_before_vllms():
    def schemes(pattern):
        read = read_gptq({**GPTQ, "dynamic": {pattern: {"sym": False}}})
        return read.schemes(["q_proj", "k_proj", "v_proj"], ["qkv_proj"] * 3)

    plain, ruled = Scheme(4, 128, True), Scheme(4, 128, False)
    assert schemes("+:.*v_proj") == [plain, plain, ruled]
    assert schemes("+:qkv_proj") == [ruled] * 3


@pytest.mark.version_sensitive
@pytest.mark.parametrize(("kind", "fields"), [(GptqConfig, GPTQ), (AwqConfig, AWQ)])
@pytest.mark.parametrize(
    "pattern",
    [
        r"model\.language_model\.layers\.0\..*",
        r"model\.language_model\.layers\.0\.mlp\.(gate|up)_proj",
        r"model\.language_model\.layers\.0\.mlp\.gate_up_proj",
        r"language_model\.model\.layers\.0\.mlp\.(gate|up)_proj",
        r"language_model\.model\.layers\.0\.mlp\.gate_up_proj",
    ],
)
def test_rules_find_the_layers_that_vllm_renames(tmp_path, kind, fields, pattern):
    names = [f"model.language_model.layers.{n}.mlp.{x}_proj" for n in "01" for x in ("gate", "up")]
    tensors = {f"{name}.qweight": torch.zeros(1, dtype=torch.int32) for name in names}
    save_file(tensors, tmp_path / "model.safetensors")
    config = kind.from_config({**fields, "dynamic": {f"+:{pattern}": {"group_size": 32}}})
    config.maybe_update_config(str(tmp_path))
    config.packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}
    renames = {"model.language_model.": "language_model.model."}
    config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix=renames))
    for layer, size in enumerate([32, 128]):
        schemes = config.schemes_by_part(f"language_model.model.layers.{layer}.mlp.gate_up_proj")
        assert [scheme.group_size for scheme in schemes.values()] == [size] * 2


KEYS = st.sampled_from(
    sorted({*gptq_fields._GPTQ_FIELDS, *compressed_fields._WEIGHT_FIELDS, "targets", "weights"})
) | st.text("+-:.*([\\{1}re", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 4, 8, 32, 2**70, 4.0, "group", "GEMM"])
    | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)  # fmt: skip


def objects_in(value):
    if isinstance(value, dict):
        yield value
        for item in value.values():
            yield from objects_in(item)


@pytest.mark.parametrize(
    ("kind", "sound"),
    [
        (GptqConfig, {**GPTQ, "dynamic": {"+:.*mlp": {"bits": 8}}}),
        (AwqConfig, {**AWQ, "dynamic": {"-:.*gate": {}}}),
        (AutoRoundConfig, {**ROUNDED, "extra_config": {".*mlp": {"bits": 8}, "a": {"bits": 16}}}),
        (CompressedConfig, compressed(group={"input_activations": {"strategy": "tensor"}})),
    ],
)
@settings(max_examples=200)
@given(data=st.data())
def test_any_config_gives_a_result_or_a_clear_error(kind, sound, data):
    config = copy.deepcopy(sound)
    for _ in range(data.draw(st.integers(1, 3))):
        part = data.draw(st.sampled_from(list(objects_in(config))))
        part[data.draw(st.sampled_from([*part, "format"]) | KEYS)] = data.draw(VALUES)
    try:
        outcome = kind.from_config(config)
    except PluginError as error:
        outcome = str(error)
    assert isinstance(outcome, kind) or "checkpoint" in outcome

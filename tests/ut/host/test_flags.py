"""From a command line to a config: what is refused, what is warned of, and the defaults."""

import copy
import dataclasses
import json
import os
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoConfig
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.input_processor import InputProcessor

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.core.errors import PluginError
from backend_plugin.host.current import current_device
from backend_plugin.host.startup import flags
from backend_plugin.host.startup.refusals import refuse_unsupported_config
from backend_plugin.host.step.processor_classes import processor_classes
from backend_plugin.settings import Options
from tests.support.cgroups import write_files
from tests.support.engine import inspect_in_process
from tests.support.patches import forced
from tests.support.tiny_models import tiny_config, tiny_model

EIGHT_BILLION = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}


@pytest.fixture(scope="module")
def configure():
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())

    def create(*words, model=None, usage=UsageContext.OPENAI_API_SERVER):
        given = [f"--model={model or tiny_model('llama')}", "--skip-tokenizer-init", *words]
        with inspect_in_process():
            # A copy, because vLLM writes into the parser's defaults.
            arguments = AsyncEngineArgs.from_cli_args(copy.deepcopy(parser.parse_args(given)))
            return arguments.create_engine_config(usage)

    return create


def config_only(folder, model_type, architecture, **settings):
    AutoConfig.for_model(model_type, architectures=[architecture], **settings).save_pretrained(
        folder
    )
    return folder


def test_a_gpu_chart_gets_one_message_with_every_flag(configure):
    chart = [
        "--enable-dbo", "--enable-sleep-mode", "--enable-expert-parallel", "--enable-eplb",
        "--kv-cache-dtype=nvfp4", "--quantization=fp8", "--attention-backend=FLASHINFER",
        "--cpu-offload-gb=4", "--enable-cumem-allocator", "--moe-backend=triton", "--block-size=24",
        "--gdn-prefill-backend=triton", "--compilation-config.mode=3",
        "--attention-config.use_trtllm_attention=true", "--load-format=fastsafetensors",
    ]  # fmt: skip
    others = [
        '--additional-config={"treads": 2, "replay": "perhaps"}',
        '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_both"}',
    ]
    with pytest.raises(PluginError, match="found 17 problems") as caught:
        configure(*chart, *others)
    names = [word.partition("=")[0] for word in chart if "quantization" not in word]
    names += ["fp8 quantization", "'treads'", "replay must be", "NixlConnector"]
    assert [name for name in names if name not in str(caught.value)] == []
    with forced("flags_checked_first", False), pytest.raises((PluginError, ValueError)) as caught:
        configure(*chart, *others)
    assert "--enable-dbo" not in str(caught.value)


def test_a_flag_that_no_list_knows_is_refused(configure, monkeypatch):
    """As a renamed or a new one would be."""
    monkeypatch.setattr(flags, "WORKING_FLAGS", flags.WORKING_FLAGS - {"watermark"})
    configure()
    with pytest.raises(PluginError, match="does not support --watermark"):
        configure("--watermark=0.1")


def test_quantization_settings_are_refused_only_where_the_user_gave_them(configure):
    with pytest.raises(PluginError, match=r"^\S+ does not support --quantization-config"):
        configure("--quantization=int8", '--quantization-config={"ignore": ["lm_head"]}')
    with pytest.raises(PluginError, match=r"^\S+ does not support \w+ quantization"):
        configure("--quantization=fp8_per_block")


def test_the_choice_of_vllms_model_runner_is_not_called_idle(
    configure, monkeypatch, plugin_warnings
):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    if is_open(VLLM.before("0.34")):
        configure()
        (warning,) = plugin_warnings
        assert "still changes the scheduler's messages" in warning
    else:
        with pytest.raises(ValueError, match="VLLM_USE_V2_MODEL_RUNNER"):
            configure()


def test_a_config_built_without_flags_is_checked_too(configure):
    config = configure()
    config.model_config.return_sampling_mask = True
    with pytest.raises(PluginError, match="--return-sampling-mask"):
        refuse_unsupported_config(config, current_device())


def test_defaults_and_flags_that_turn_things_off_pass_in_silence(configure, plugin_warnings):
    configure("--no-enable-lora", "--no-async-scheduling", "--moe-backend=auto", "--enforce-eager")
    assert plugin_warnings == []


def test_what_has_no_effect_is_named(configure, monkeypatch, plugin_warnings):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    configure("--dp-sync-interval=3", "--async-scheduling", "--compilation-config.cache_dir=/x")
    assert {warning.split()[0] for warning in plugin_warnings} == {
        "--dp-sync-interval",
        "--async-scheduling",
        "--compilation-config.cache_dir",
        "VLLM_USE_DEEP_GEMM",
    }


def test_options_may_be_quoted(configure):
    config = configure('--additional-config={"threads": "1", "replay": "false"}')
    assert Options.parse(config.additional_config) == Options(threads=1, replay=False)


def test_an_installed_logits_processor_that_cannot_be_imported(
    configure, tmp_path, monkeypatch, plugin_warnings
):
    files = {
        "banning-1.dist-info/METADATA": "Name: banning\nVersion: 1",
        "banning-1.dist-info/entry_points.txt": "[vllm.logits_processors]\nno_fives = banning:Ban",
    }
    write_files(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(PluginError, match="logits processor no_fives, which banning installs"):
        configure()
    monkeypatch.setenv("VLLM_PLUGINS", "backend_plugin")
    assert processor_classes(configure()) == []
    assert ["no_fives" in warning for warning in plugin_warnings] == [True]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["tests.support.processors.NoRepeats"], "as module:Class"),
        (["tests.support.processors:Missing"], "cannot be imported"),
        (["tests.support.processors:argument"], "is not a subclass"),
        (["tests.support.processors:NoRepeats", "--runner=pooling"], "with a pooling model"),
        pytest.param(
            [
                "tests.support.processors:AdaptedNoRepeats",
                '--speculative-config={"method": "ngram", "num_speculative_tokens": 2}',
            ],
            "speculative decoding with the logits processor AdaptedNoRepeats",
            marks=pytest.mark.skipif(is_open(VLLM.at_least("0.34")), reason="it has no adapter"),
        ),
    ],
)
def test_a_logits_processor_that_cannot_run_is_refused(configure, flags, problem):
    config = configure("--logits-processors", *flags)
    with pytest.raises(PluginError, match=problem):
        processor_classes(config)


def test_extra_args_that_nothing_reads_are_refused_only_with_their_patch(configure):
    def validate():
        front_end = SimpleNamespace(vllm_config=config, model_config=config.model_config)
        check = InputProcessor._build_logits_processors_params_validator(front_end)
        return check(SamplingParams(extra_args={"mirostat": 2}))

    config = configure()
    with pytest.raises(VLLMValidationError, match="'mirostat', but no logits processor"):
        validate()
    with forced("either_processor_interface", False):
        assert validate() is None


def test_a_models_own_settings_are_not_blamed_on_the_user(configure, tmp_path, monkeypatch):
    sparse = config_only(tmp_path, "deepseek_v32", "DeepseekV32ForCausalLM")
    configure(model=sparse)
    device = current_device()
    dense = dataclasses.replace(device.capabilities, sparse_attention=False)
    monkeypatch.setattr(device, "capabilities", dense)
    with pytest.raises(PluginError, match=r"^\S+ does not support sparse attention on the cpu"):
        configure(model=sparse)


def test_gemma_4s_assistant_is_refused(configure, tmp_path):
    sizes = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text = tiny_config("gemma4", num_kv_shared_layers=4, **sizes).to_dict()
    config_only(
        tmp_path,
        "gemma4_assistant",
        "Gemma4AssistantForCausalLM",
        text_config=text,
        backbone_hidden_size=64,
    )
    speculation = json.dumps({"model": str(tmp_path), "num_speculative_tokens": 2})
    with pytest.raises(PluginError, match="does not support Gemma 4's assistant"):
        configure(f"--speculative-config={speculation}", model=tiny_model("gemma4"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mla_use_nope": False}, "config without linear_attn_config and mla_use_nope"),
        ({"attn_res_block_size": 2}, "Kimi models with attn_res_block_size"),
    ],
)
def test_what_kimi_linears_layers_would_ignore_is_refused(configure, tmp_path, changes, message):
    tiny_config("kimi-linear", architectures=["KimiLinearForCausalLM"], **changes).save_pretrained(
        tmp_path
    )
    with pytest.raises(PluginError, match=message):
        configure(model=tmp_path)


@pytest.mark.parametrize(
    "sharing",
    [
        {"indexer_types": ["full", "full", "shared", "full"]},
        {"index_topk_pattern": "FFSF"},
        {"index_topk_freq": 2},
    ],
)
def test_a_pipeline_stage_must_begin_with_an_indexer(configure, tmp_path, monkeypatch, sharing):
    glm = config_only(
        tmp_path, "glm_moe_dsa", "GlmMoeDsaForCausalLM", num_hidden_layers=4, **sharing
    )
    with pytest.raises(PluginError, match=r"begins at layer 2, which has no .* one of: 0, 1, 3\."):
        configure("--pipeline-parallel-size=2", model=glm)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "3,1")
    configure("--pipeline-parallel-size=2", model=glm)


@pytest.fixture
def host(monkeypatch):
    device, real = current_device(), psutil.virtual_memory()
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(
        device, "capabilities", dataclasses.replace(device.capabilities, thread_speed=100e9)
    )

    def become(cpus, gibibytes):
        memory = real._replace(total=gibibytes << 30, available=gibibytes << 30)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        # CPUs that no machine has, and so none with a hyperthread.
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9000, 9000 + cpus)))
        monkeypatch.setattr("backend_plugin.system.cgroup.cpu_quota", lambda root: None)

    return become


@pytest.mark.parametrize(
    ("cpus", "gibibytes", "words", "expected"),
    [
        (2, 24, [], (256, 128)),
        (2, 256, [], (256, 128)),
        (96, 24, [], (512, 256)),
        (96, 256, [], (512, 256)),
        (1000, 256, [], (2048, 256)),
        (2, 256, ["--max-num-seqs=512"], (1024, 512)),
        (2, 256, ["--max-num-batched-tokens=4096"], (4096, 256)),
        (2, 256, ["--no-enable-chunked-prefill"], (2048, 128)),
    ],
)
def test_the_step_follows_compute_and_not_memory(
    configure, host, tmp_path, cpus, gibibytes, words, expected
):
    host(cpus, gibibytes)
    model = config_only(tmp_path, "llama", "LlamaForCausalLM", **EIGHT_BILLION)
    step = configure(*words, model=model).scheduler_config
    assert (step.max_num_batched_tokens, step.max_num_seqs) == expected


def test_steps_are_larger_for_sparse_experts_and_offline(configure, host, tmp_path):
    host(2, 256)
    experts = config_only(tmp_path / "experts", "qwen3_moe", "Qwen3MoeForCausalLM")
    assert configure(model=experts).scheduler_config.max_num_batched_tokens == 512
    dense = config_only(tmp_path / "dense", "llama", "LlamaForCausalLM", **EIGHT_BILLION)
    offline = configure(model=dense, usage=UsageContext.LLM_CLASS)
    assert offline.scheduler_config.max_num_batched_tokens == 2048


def test_without_its_patch_the_step_would_follow_memory(configure, host, tmp_path):
    host(2, 256)
    model = config_only(tmp_path, "llama", "LlamaForCausalLM", **EIGHT_BILLION)
    with forced("step_size_from_compute", False):
        assert configure(model=model).scheduler_config.max_num_batched_tokens > 2048

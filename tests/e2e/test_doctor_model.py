"""`backend-plugin doctor MODEL` predicts what a real start would need, or refuse."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig

from backend_plugin.cli.main import main
from backend_plugin.compat.patching import declared_patches
from backend_plugin.core.memory import Memory, format_bytes
from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.host.current import current_device
from backend_plugin.host.startup.dry_run import ModelEstimate
from tests.support.engine import inspect_in_process, runner_of
from tests.support.estimate import estimate_model
from tests.support.patches import forced
from tests.support.scenarios import small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import true_model
from tests.support.vision import tiny_qwen_vl


@pytest.fixture
def doctor(capfd):
    def run(*arguments):
        capfd.readouterr()
        with inspect_in_process():
            status = main(["doctor", "--json", *map(str, arguments)])
        out = capfd.readouterr().out
        return status, json.loads(out[out.rindex('{\n  "versions"') :])

    return run


@pytest.mark.version_sensitive
@pytest.mark.parametrize("name", ["qwen3-next", "deepseek-v3"])
def test_its_figures_are_those_of_a_real_start(doctor, tmp_path, name):
    shutil.copy(Path(tiny_model(name), "config.json"), tmp_path)
    status, report = doctor(tmp_path, "--dtype=float32", "--max-model-len=256")
    assert (status, report["problems"]) == (0, [])
    weights = sum(weight.nbytes for weight in true_model(tiny_model(name)).parameters())
    assert report["model"]["weights_bytes"] == pytest.approx(weights, rel=0.001)
    with small_engine(tiny_model(name), block_size=64, max_num_seqs=1) as llm:
        storage = runner_of(llm).cache.tensors[0].untyped_storage()
        assert storage.nbytes() == report["model"]["cache_for_one_request_bytes"]


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("bert", {"architectures": ["BertModel"], "hidden_size": 36}, "a head size of 3"),
        (
            "llama",
            {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 400, "hidden_size": 65536},
            "is free",
        ),
    ],
)
def test_a_model_that_cannot_be_served(doctor, tmp_path, model_type, settings, message):
    AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    status, report = doctor(tmp_path)
    assert status == 1
    assert message in report["problems"][0]


def test_it_takes_the_flags_of_vllm_serve(doctor):
    flags = ["--additional-config", '{"threads": 1}', "--kv-cache-memory-bytes", 10**7]
    status, report = doctor(tiny_model("llama"), "--max-model-len", "1k", *flags)
    assert (status, report["device"]["threads"]) == (0, 1)
    assert report["model"].items() >= {"cache_bytes": 10**7, "max_model_len": 1000}.items()
    for flag in ("--enable-sleep-mode", "--no-such-flag"):
        status, report = doctor(tiny_model("llama"), flag)
        assert status == 1
        assert flag in report["problems"][0]


def test_it_lists_every_problem_of_a_command_for_gpus_and_the_flags_to_drop(doctor, capfd):
    command = ["vllm", "serve", tiny_model("llama"), "--port", "9000", "--api-key", "secret"]
    command += ["--cpu-offload-gb", "4", "--enable-sleep-mode", "--cudagraph-capture-sizes", "1"]
    command += [
        "--enable-auto-tool-choice",
        "--hf-tokne=secret",
        f"--kv-cache-memory-bytes={2**45}",
    ]
    status, report = doctor(*command)
    causes = ["--hf-tokne", "--tool-call-parser", "--cpu-offload-gb", "--enable-sleep-mode", "KV"]
    assert (status, len(report["problems"])) == (1, len(causes))
    assert all(any(cause in problem for problem in report["problems"]) for cause in causes)
    dropped = ["--cpu-offload-gb", "--cudagraph-capture-sizes", "--enable-sleep-mode"]
    assert sorted(report["flags_to_drop"]) == dropped
    assert "secret" not in json.dumps(report)
    with inspect_in_process():
        main(["doctor", *map(str, command)])
    assert f"no use here: {' '.join(report['flags_to_drop'])}\n" in capfd.readouterr().out


@pytest.mark.version_sensitive
def test_it_reads_a_config_file_and_flags_before_the_model(doctor, tmp_path):
    file, model = tmp_path / "serve.yaml", tiny_model("llama")
    file.write_text(f"model: {model}\nport: 9000\nmax-model-len: 100\nmax_num_seqs: 3\n")
    status, report = doctor("--config", file, "--max-num-seqs", 5)
    expected = {"name": str(model), "max_model_len": 100, "max_num_seqs": 5}
    assert (status, report["problems"]) == (0, [])
    assert report["model"].items() >= expected.items()
    assert doctor("--port", 9000, "--dtype", "float16", model)[1]["model"]["dtype"] == "float16"
    for flags, cause in (
        (["--config", tmp_path / "absent.yaml"], "absent.yaml"),
        (["--port", "eighty"], "eighty"),
        (["--ssl-keyfile", tmp_path / "absent.pem"], "absent.pem"),
        (["--quantization=bitsandbytes"], "int8 or int4"),
        (["--enable-auto-tool-choice", "--tool-call-parser=nobodys"], "nobodys"),
    ):
        status, report = doctor(model, *flags)
        assert status == 1
        assert cause in report["problems"][0]


def test_without_a_model_an_unknown_flag_is_a_misuse(capfd):
    assert main(["doctor", "--no-such-flag"]) == 2
    assert "--no-such-flag" in capfd.readouterr().err


def llama_2_7b(folder, monkeypatch, free_gib):
    """It has 12.6 GiB of weights, and 8 GiB of cache for a request of this length."""
    settings = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 16384}
    AutoConfig.for_model("llama", dtype="bfloat16", **settings).save_pretrained(folder)
    monkeypatch.setattr(CpuDevice, "memory", lambda _: Memory(2**35, free_gib * 2**30, 0))
    monkeypatch.setattr(ModelEstimate, "speed", lambda _: {})


@pytest.mark.parametrize(
    ("free_gib", "advice"),
    [
        (17, ["--max-model-len N", "--quantization int8"]),
        (7, ["--quantization int4 --max-model-len N"]),
        (2, []),
    ],
)
def test_it_says_what_would_fit_and_is_right(doctor, tmp_path, monkeypatch, free_gib, advice):
    llama_2_7b(tmp_path, monkeypatch, free_gib)
    status, report = doctor(tmp_path)
    assert status == 1
    assert [re.sub(r"len \d+", "len N", way) for way in report["would_fit_with"]] == advice
    for way in report["would_fit_with"]:
        assert doctor(tmp_path, *way.split())[1]["problems"] == []


def test_rounding_is_no_cure_on_a_device_that_expands_it(doctor, tmp_path, monkeypatch):
    llama_2_7b(tmp_path, monkeypatch, free_gib=17)
    device = current_device()
    expanding = replace(device.capabilities, expands_rounded_weights=True)
    monkeypatch.setattr(device, "capabilities", expanding)
    (way,) = doctor(tmp_path)[1]["would_fit_with"]
    assert way.startswith("--max-model-len")
    assert "One request of 16384" in doctor(tmp_path, "--quantization=int8")[1]["problems"][0]


@pytest.mark.parametrize("limit", ["--kv-cache-memory-bytes=2G", "--gpu-memory-utilization=0.5"])
def test_a_cache_that_a_flag_makes_too_small(doctor, tmp_path, monkeypatch, limit):
    llama_2_7b(tmp_path, monkeypatch, free_gib=30)
    status, report = doctor(tmp_path, limit)
    assert status == 1
    assert "One request of 16384 tokens" in report["problems"][0]
    flag, length = report["would_fit_with"][0].split()
    assert (flag, doctor(tmp_path, limit, flag, length)[0]) == ("--max-model-len", 0)


def test_a_token_reads_its_own_experts_and_no_embedding_table(doctor):
    doctor()  # this activates the plugin
    model = true_model(folder := tiny_model("qwen3-moe"))
    share = model.config.num_experts_per_tok / model.config.num_experts
    expected = sum(
        weight.nbytes * (share if ".experts." in name else "embed_tokens" not in name)
        for name, weight in model.named_parameters()
    )
    reads = estimate_model(folder, "float32", 256).reads
    assert reads == (pytest.approx(expected, rel=0.02), None)
    for bits in (8, 4):
        rounded = estimate_model(folder, "float32", 256, [f"--quantization=int{bits}"]).reads
        assert rounded.size < reads.size * bits / 16
    assert doctor(folder)[1]["speed"].keys() == {
        "read_bytes_per_second",
        "decode_tokens_per_second",
    }


def test_a_refusal_names_the_images_share_and_flags_that_shrink_it(doctor):
    def activations(*flags):
        status, report = doctor(tiny_qwen_vl(), "--max-model-len=256", *flags)
        assert status == 0, report["problems"]
        return report["model"]["activations_bytes"]

    whole, text = activations(), activations("--skip-mm-profiling")
    no_video = '--limit-mm-per-prompt={"video": 0}'
    small = activations(no_video, '--mm-processor-kwargs={"max_pixels": 1024}')
    assert activations("--language-model-only") <= text < small < activations(no_video) <= whole
    for flag in ("--gpu-memory-utilization=0.001", f"--kv-cache-memory-bytes={2**45}"):
        (problem,) = doctor(tiny_qwen_vl(), "--max-model-len=256", flag)[1]["problems"]
        assert f"Images and videos take {format_bytes(whole - text)}" in problem
        for way_out in ("--language-model-only", "--limit-mm-per-prompt", "max_pixels"):
            assert way_out in problem
    (problem,) = doctor(tiny_model("llama"), "--gpu-memory-utilization=0.001")[1]["problems"]
    assert "Images" not in problem


@pytest.mark.parametrize("patched", [True, False])
def test_its_model_leaves_no_empty_rope_table_to_later_ones(doctor, monkeypatch, patched):
    from vllm.model_executor.layers import rotary_embedding

    monkeypatch.setattr(rotary_embedding, "_ROPE_DICT", shared := {})
    doctor()  # this activates the plugin, whose patch can then be forced
    with forced("dry_run_rope_cache", patched):
        assert doctor(tiny_model("llama"))[0] == 0
    assert [rope.cos_sin_cache.is_meta for rope in shared.values()] == ([] if patched else [True])


def test_it_lists_patches_and_gates_apart(doctor, capfd):
    _, report = doctor()
    patches = {patch["name"]: patch for patch in report["patches"] if patch["targets"]}
    assert list(patches) == [patch.name for patch in declared_patches()]
    assert all(patch["remove_when"] for patch in patches.values())
    gates = {gate["name"]: gate["status"] for gate in report["gates"]}
    assert (gates["hybrid_state_kinds"], gates["compressed_splitfuse_mask"]) == ("open", "closed")
    main(["doctor"])
    patch_lines, gate_lines = capfd.readouterr().out.split("\nGates\n")
    assert "rebinds: vllm.distributed.parallel_state:_TP\n" in patch_lines
    assert f"remove when: {patches['native_llama']['remove_when']}\n" in patch_lines
    assert "hybrid_state_kinds" in gate_lines
    assert "hybrid_state_kinds" not in patch_lines


def test_programs_still_find_a_gate_among_the_patches(doctor):
    states = {entry["name"]: entry["status"] for entry in doctor()[1]["patches"]}
    assert states["hybrid_state_kinds"] == "applied"
    assert states["compressed_splitfuse_mask"] == "not needed"


def test_a_folder_without_a_config(doctor, tmp_path):
    status, report = doctor(tmp_path)
    assert status == 1
    assert f"vLLM cannot use {tmp_path}" in report["problems"][0]

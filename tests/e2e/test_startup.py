"""Start-up refuses what it cannot do, and says why."""

import os
import time

import pytest
import torch

from backend_plugin.core.errors import PluginError
from backend_plugin.core.memory import Memory
from backend_plugin.system import contention, numa
from backend_plugin.system.affinity import confine_threads
from backend_plugin.system.machine import Machine
from tests.support.cgroups import MIB, write_cgroup, write_numa_nodes
from tests.support.engine import engine, generate, greedy, runner_of
from tests.support.hub import SMOLLM
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers, random_prompts


def llama(**settings):
    return engine(tiny_model("llama"), skip_tokenizer_init=True, **settings)


def cache_tokens(llm):
    cache = llm.llm_engine.vllm_config.cache_config
    return cache.num_gpu_blocks * cache.block_size


@pytest.fixture
def device():
    from backend_plugin.host.current import current_device

    return current_device()


@pytest.mark.version_sensitive
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "fp8"}, "fp8 quantization"),
        ({"kv_cache_dtype": "fp8_ds_mla"}, "--kv-cache-dtype fp8_ds_mla"),
        ({"block_size": 24}, "--block-size 24. Use a multiple of 16"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"attention_config": {"backend": "FLASH_ATTN"}}, "--attention-config.backend"),
        ({"compilation_config": {"mode": 3}}, "torch.compile"),
        ({"compilation_config": {"cudagraph_mode": "FULL"}}, "CUDA graphs"),
        ({"additional_config": {"treads": 2}}, "no option 'treads'. The options are: threads"),
        ({"additional_config": {"threads": 0}}, "positive integer"),
        ({"additional_config": {"threads": 10**4}}, "may run on"),
        ({"kv_cache_memory_bytes": 2**45}, "--kv-cache-memory-bytes asks for"),
        ({"num_gpu_blocks_override": 2**40}, "--num-gpu-blocks-override asks for"),
        ({"gpu_memory_utilization": 0.001}, "Lower --max-model-len"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_refused_settings(settings, message):
    with pytest.raises(PluginError, match=message), llama(**settings):
        pass


def test_an_encoder_decoder_model_other_than_whisper_is_refused():
    message = "encoder-decoder models other than Whisper, such as Llama"
    with (
        pytest.raises(PluginError, match=message),
        llama(hf_overrides={"is_encoder_decoder": True}),
    ):
        pass


def test_a_model_class_that_insists_on_a_gpu_is_named(monkeypatch):
    from vllm.model_executor.models.llama import LlamaMLP

    def insist(*args, **kwargs):
        raise AssertionError("it requires FlashInfer")

    monkeypatch.setattr(LlamaMLP, "__init__", insist)
    with (
        pytest.raises(PluginError, match=r"build LlamaForCausalLM .* requires FlashInfer"),
        llama(),
    ):
        pass


def test_the_cache_is_no_larger_than_the_requests_can_use():
    with llama(max_model_len=256, max_num_seqs=3) as llm:
        assert cache_tokens(llm) == 3 * 256 + 64  # and the pool's spare block


@pytest.mark.parametrize(("version", "numa"), [(1, False), (2, True)])
def test_the_cache_fits_a_container(tmp_path, monkeypatch, device, version, numa):
    write_cgroup(tmp_path, version, memory=(900 * MIB, 600 * MIB))
    if numa:
        write_numa_nodes(tmp_path, lambda cpu: 0)
    monkeypatch.setattr(device, "machine", Machine(tmp_path))
    with llama(max_model_len=1024, max_num_seqs=2048, max_num_batched_tokens=2048) as llm:
        bytes_per_token = 2 * 2 * 2 * 16 * 4
        assert 100 * MIB < cache_tokens(llm) * bytes_per_token < 150 * MIB


def test_the_variables_of_vllms_cpu_build(monkeypatch):
    mask = os.sched_getaffinity(0)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", str(max(mask)))
    try:
        with llama() as llm:
            assert cache_tokens(llm) * 2 * 2 * 2 * 16 * 4 == 2**30
            assert (os.sched_getaffinity(0), torch.get_num_threads()) == ({max(mask)}, 1)
        monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "99999")
        with pytest.raises(PluginError, match="VLLM_CPU_KVCACHE_SPACE asks for"), llama():
            pass
    finally:
        confine_threads(mask)


@pytest.mark.parametrize(("option", "expected"), [({}, 1), ({"threads": 2}, 2)])
def test_only_the_default_threads_give_way_to_neighbours(monkeypatch, option, expected):
    """The neighbours are simulated: by this account they take every CPU."""
    monkeypatch.setattr(Machine, "busy_seconds", lambda self, cpus: 1e3 * time.monotonic())
    monkeypatch.setattr(contention, "WINDOW_SECONDS", 0)
    with llama(additional_config=option) as llm:
        outputs = generate(llm, random_prompts(9), greedy(40))
        assert torch.get_num_threads() == expected
    assert_matches_transformers(tiny_model("llama"), outputs)


def test_weights_that_do_not_fit_are_refused_before_they_are_read(monkeypatch, device):
    monkeypatch.setattr(device, "memory", lambda: Memory(1024 * MIB, 200 * MIB, 0))
    with (
        pytest.raises(PluginError, match=r"weights need 513.* 200.0 MiB of 1.00 GiB"),
        engine(SMOLLM),
    ):
        pass


def test_a_denied_numa_call_costs_one_warning(tmp_path, monkeypatch, device, plugin_warnings):
    def denied(nodes):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(Machine, "numa_nodes", lambda self: [0, 1])
    monkeypatch.setattr(numa, "interleave_memory", denied)
    with llama() as llm:
        assert runner_of(llm).device is device
        assert_matches_transformers(tiny_model("llama"), generate(llm, random_prompts(9)))
    assert len(plugin_warnings) == 1
    assert "NUMA nodes ([Errno 1] Operation not permitted)" in plugin_warnings[0]

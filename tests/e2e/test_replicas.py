"""--data-parallel-size and --numa-bind."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from backend_plugin.core.errors import UnsupportedError
from tests.support.engine import generate, greedy
from tests.support.ranks import on_ranks, ranks
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.server import serve
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

CPUS = sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("name", "tensor"), [("qwen3-moe", 1), pytest.param("llama", 2, marks=pytest.mark.exhaustive)]
)
def test_replicas_divide_the_requests_the_cpus_and_the_memory(name, tensor, tmp_path):
    def complete(prompt, headers=None, temperature=0):
        body = {"prompt": prompt, "max_tokens": 12, "temperature": temperature, "ignore_eos": True}
        body["return_token_ids"] = True
        response = httpx.post(
            f"{server.url}/v1/completions", json=body, headers=headers, timeout=99
        )
        assert response.is_success, response.text
        return response.json()["choices"][0]["token_ids"]

    model = tiny_model(name)
    with small_engine(model) as llm:
        expected = [list(out.outputs[0].token_ids) for out in generate(llm, PROMPTS, greedy())]
    flags = ["--data-parallel-size=2", f"--tensor-parallel-size={tensor}", "--api-server-count=1"]
    flags += ["--skip-tokenizer-init", "--dtype=float32", "--gpu-memory-utilization=0.2"]
    flags += ["--max-num-seqs=2048", "--max-model-len=65536"]
    variables = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    with serve(model, *flags, log=tmp_path / "log", variables=variables) as server:
        first, second = (complete(PROMPTS[0], {"X-data-parallel-rank": rank}, 2) for rank in "01")
        assert first != second
        with ThreadPoolExecutor(6) as clients:
            assert list(clients.map(complete, PROMPTS * 3)) == expected * 3
        # One replica answers while the other is idle.
        assert complete(PROMPTS[0], {"X-data-parallel-rank": "1"}) == expected[0]
        metrics = httpx.get(f"{server.url}/metrics").text
    counts = re.findall(r'vllm:generation_tokens_total\{engine="\d".*\} (\S+)', metrics)
    assert [float(count) > 0 for count in counts] == [True, True]
    log = server.log.read_text()
    assert "Unrecognized" not in log
    assert (
        len(set(re.findall(r"cpus: (\S+), threads", log))) == 2 * tensor or len(CPUS) < 2 * tensor
    )
    caches = re.findall(r"KV cache takes up to (\S+) (.)iB", log)
    assert len(caches) == 2 * tensor
    total = sum(float(size) * 2 ** {"M": 20, "G": 30}[unit] for size, unit in caches)
    assert total < 0.2 * psutil.virtual_memory().total


def placement(runner):
    policies = {line.split()[1] for line in Path("/proc/self/numa_maps").read_text().splitlines()}
    return os.sched_getaffinity(0), policies


def test_numa_bind_gives_each_rank_its_cpus_and_binds_its_memory(capfd):
    model, lists = tiny_model("llama"), [str(CPUS[-1]), str(CPUS[0])]
    with small_engine(model, numa_bind=True, numa_bind_cpus=lists, **ranks(2)) as llm:
        masks = on_ranks(llm, lambda runner: os.sched_getaffinity(0))
        assert_matches_transformers(model, generate(llm, PROMPTS))
        # A kernel without NUMA has no such file, and a container may be denied the call.
        if Path("/proc/self/numa_maps").exists() and "NUMA node (" not in str(capfd.readouterr()):
            assert all("bind:" in str(policies) for _, policies in on_ranks(llm, placement))
    assert masks == [{CPUS[-1]}, {CPUS[0]}]


def test_replicas_with_kv_transfer_are_refused():
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs

    transfer = {"kv_connector": "MooncakeConnector", "kv_role": "kv_both"}
    arguments = EngineArgs(
        tiny_model("llama"),
        skip_tokenizer_init=True,
        data_parallel_size=2,
        kv_transfer_config=KVTransferConfig(**transfer),
    )
    with pytest.raises(UnsupportedError, match="--data-parallel-size above 1 with KV transfer"):
        arguments.create_engine_config()

"""What `vllm serve` starts, and what it says meanwhile."""

import os
import re
import sys

import httpx
import pytest

from tests.support.hub import SMOLLM, downloaded
from tests.support.server import engine_of, idle_warnings, serve, start_method

# Runs a program, and logs each process that it or a fork of it starts.
WATCHED = """
import runpy, sys
def watch(event, details):
    if event == "subprocess.Popen":
        print("Started", details[1], flush=True)
sys.addaudithook(watch)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.version_sensitive
def test_it_forks_its_engine_starts_no_compiler_and_warns_of_nothing(tmp_path):
    assert "VLLM_WORKER_MULTIPROC_METHOD" not in os.environ
    prefix = ["env", "-u", "HUMMING_DISABLE_PARALLEL_BUILD", sys.executable, "-c", WATCHED]
    with serve(downloaded(SMOLLM), log=tmp_path / "log", prefix=prefix) as server:
        body = {"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
        assert "Paris" in httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).text
        assert start_method(server) == "fork"
        ports = [x.laddr.port for x in engine_of(server).net_connections("tcp")]
        assert httpx.URL(server.url).port not in ports
        assert idle_warnings(server.log) == []
        lines = server.log.read_text().splitlines()
    started = [line for line in lines if "Started [" in line]
    assert started, "the hook sees nothing"
    assert [line for line in started if re.search(r"humming|ninja|nvcc|\bg\+\+|\bgcc", line)] == []


@pytest.mark.exhaustive
def test_a_start_method_that_the_user_sets_is_kept(tmp_path):
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with serve(downloaded(SMOLLM), log=tmp_path / "log", variables=variables) as server:
        assert start_method(server) == "spawn"

"""Ranks under Ray and on two nodes. Both listen on every interface, so they run in namespaces."""

import ctypes
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.lab import Forked, preload_vllm, run_vllm
from tests.support.namespaces import in_own_network
from tests.support.server import wait_until
from tests.support.split import await_health, complete
from tests.support.tools import lack, require_tool

ADDRESSES = ("10.0.0.1", "10.0.0.2")


def _expected(model, prompts):
    from tests.support.engine import generate
    from tests.support.scenarios import small_engine

    with small_engine(model) as llm:
        return generate(llm, prompts)


def _under_ray(model, prompts):
    import ray

    # As for a cluster that is started by hand, its workers inherit none of the server's variables.
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.pop("BACKEND_PLUGIN_DEVICE", None)
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
    os.environ.update(BACKEND_PLUGIN_DEVICE="reference", BACKEND_PLUGIN_TRANSFER_TOKEN="secret")

    from tests.support.engine import generate
    from tests.support.ranks import on_ranks, ranks
    from tests.support.scenarios import speculating_engine

    def facts(runner):
        shown = str(ray.get_runtime_context().runtime_env)
        token = os.environ["BACKEND_PLUGIN_TRANSFER_TOKEN"]
        return runner.device.name, token, token in shown, os.sched_getaffinity(0)

    speculation = {"method": "draft_model", "model": model}
    layout = {"distributed_executor_backend": "ray", **ranks(pipeline=2)}
    with speculating_engine(model, speculation, **layout) as llm:
        return generate(llm, prompts), on_ranks(llm, facts)


@pytest.mark.exhaustive
def test_ray():
    from backend_plugin.system.machine import Machine
    from tests.support.engine import assert_same
    from tests.support.scenarios import PROMPTS
    from tests.support.tiny_models import tiny_model

    if find_spec("ray") is None:
        lack("ray is not installed")
    model = tiny_model("llama")
    outputs, facts = in_own_network(_under_ray, model, PROMPTS)
    assert_same(outputs, _expected(model, PROMPTS))
    shares = Machine().divide_cpus(2) or [os.sched_getaffinity(0)] * 2
    assert facts == [("reference", "secret", False, share) for share in shares]


def _second_node():
    """A network namespace at the other end of a cable. Returns its path."""
    holder = subprocess.Popen(["unshare", "-n", "sleep", "infinity"])
    spaces = [Path(f"/proc/{pid}/ns/net") for pid in ("self", holder.pid)]
    wait_until(lambda: spaces[0].readlink() != spaces[1].readlink(), 10, "the namespace")
    enter = ["nsenter", f"--net={spaces[1]}"]
    cable = f"ip link add name wire type veth peer name wire netns {holder.pid}"
    subprocess.run(cable.split(), check=True)
    for prefix, address in zip(([], enter), ADDRESSES, strict=True):
        for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
            subprocess.run([*prefix, "ip", *command.split()], check=True)
    return spaces[1]


def _run_node(network, address, arguments):
    if network:
        assert ctypes.CDLL(None).setns(os.open(network, os.O_RDONLY), 0) == 0
    os.environ.update(VLLM_HOST_IP=address, GLOO_SOCKET_IFNAME="wire")
    run_vllm("serve", *arguments)


def _on_two_nodes(model, prompts, folder):
    flags = [model, "--dtype=float32", "--max-model-len=256", "--skip-tokenizer-init"]
    flags += ["--tensor-parallel-size=2", "--nnodes=2", f"--master-addr={ADDRESSES[0]}"]
    preload_vllm()
    second = [*flags, "--node-rank=1", "--headless"]
    Forked(folder / "second", _run_node, _second_node(), ADDRESSES[1], second)
    first = Forked(folder / "first", _run_node, None, ADDRESSES[0], [*flags, "--host=127.0.0.1"])
    server = SimpleNamespace(url="http://127.0.0.1:8000", process=first, log=first.log)
    try:
        await_health(server)
        return [complete(server, prompt)[0] for prompt in prompts]
    finally:
        sys.stderr.write((folder / "second").read_text())


@pytest.mark.exhaustive
def test_two_nodes(tmp_path):
    from tests.support.scenarios import PROMPTS
    from tests.support.tiny_models import tiny_model

    require_tool("nsenter")
    model = tiny_model("llama")
    tokens = in_own_network(_on_two_nodes, model, PROMPTS, tmp_path)
    assert tokens == [list(out.outputs[0].token_ids) for out in _expected(model, PROMPTS)]
    assert "Serving on the cpu device" in (tmp_path / "second").read_text()

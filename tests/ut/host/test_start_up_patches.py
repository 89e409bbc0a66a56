"""The patches that start-up applies only in `vllm serve`, or only on a CPU build of torch."""

import os
import socket
import sys
from argparse import Namespace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from backend_plugin import activate
from backend_plugin.system.forks import START_METHOD
from tests.support.patches import forced

PLAIN = {
    "distributed_executor_backend": None,
    "data_parallel_backend": "mp",
    "numa_bind": False,
    "numa_bind_nodes": None,
    "numa_bind_cpus": None,
}


@pytest.fixture(autouse=True)
def active():
    activate()


@pytest.mark.parametrize(
    ("patched", "given", "flags", "expected"),
    [
        (True, False, {}, "fork"),
        (False, False, {}, "spawn"),
        (True, True, {}, "spawn"),
        (True, False, {"distributed_executor_backend": "ray"}, "spawn"),
        (True, False, {"numa_bind_nodes": [0]}, "spawn"),
    ],
)
def test_when_a_server_forks_its_engine(monkeypatch, patched, given, flags, expected):
    from backend_plugin.host.current import current_device
    from backend_plugin.host.startup import engine_fork

    monkeypatch.setenv(START_METHOD, "spawn")  # as vLLM's command line leaves it
    monkeypatch.setattr(engine_fork, "start_method_was_given", lambda: given)
    monkeypatch.setattr(os, "register_at_fork", hook := mock.Mock())
    with socket.socket() as listener:
        server = SimpleNamespace(setup_server=lambda *_, **__: ("address", listener))
        modules = {engine_fork._COMMAND: server, engine_fork._SINGLE_SERVER: server}
        with mock.patch.dict(sys.modules, modules), forced("forked_engine", patched):
            engine_fork.fork_engine_of_server(current_device())
        arguments = Namespace(**PLAIN | flags)
        assert server.setup_server(arguments, reuse_port=False) == ("address", listener)
    assert (os.environ[START_METHOD], hook.called) == (expected, expected == "fork")


@pytest.mark.parametrize(
    ("patched", "accelerator", "is_called"),
    [(True, None, False), (False, None, True), (True, torch.device("cuda"), True)],
)
def test_only_a_torch_without_an_accelerator_ignores_its_caches(
    monkeypatch, patched, accelerator, is_called
):
    from backend_plugin.host.startup.cpu_torch import ignore_accelerator_caches

    original = mock.Mock()
    for name in ("empty_cache", "empty_host_cache"):
        monkeypatch.setattr(torch.accelerator, name, original, raising=False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: accelerator)
    with forced("cpu_build_of_torch", patched):
        ignore_accelerator_caches()
    torch.accelerator.empty_cache()
    torch.accelerator.empty_host_cache()
    assert original.call_count == 2 * is_called

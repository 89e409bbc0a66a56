"""SIGTERM reaches a real `vllm serve` that has running and waiting requests."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.support.lab import laboratory, preload_vllm
from tests.support.patches import forced
from tests.support.server import wait_until
from tests.support.split import TINY, cluster, post
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.version_sensitive

REQUESTS = 12  # four more than can run at once
BODY = {"prompt": [5, 6, 7], "max_tokens": 200}


@pytest.fixture(scope="module")
def lab():
    with laboratory() as call:
        yield call


def ending(response):
    """An error's code, or why the answer finished."""
    last = json.loads(response.text.removesuffix("data: [DONE]\n\n").rpartition("data: ")[2])
    return last["error"]["code"] if "error" in last else last["choices"][0]["finish_reason"]


@contextmanager
def terminated_under_load(model, *flags):
    """Yields the server, whose steps are slow, and a list that gets each request's ending."""
    with ThreadPoolExecutor(REQUESTS) as pool, cluster() as servers:
        server, endings = servers.plain(model, *TINY, *flags), []
        server.await_health()
        server.slow.touch()
        asking = [pool.submit(post, server, BODY | {"stream": i % 2 == 0}) for i in range(REQUESTS)]
        server.await_metric("num_requests_running", 8)
        server.await_metric("num_requests_waiting", REQUESTS - 8)
        os.kill(server.process.pid, signal.SIGTERM)
        yield server, endings
        endings += [ending(each.result()) for each in asking]
        wait_until(lambda: not server.process.is_alive(), 60, "the server to exit")


def cut_short(model, *flags):
    with terminated_under_load(model, *flags) as (_, endings):
        pass
    return endings


def test_by_default_every_request_ends_at_once(lab):
    assert lab(cut_short, tiny_model("llama")) == [503] * REQUESTS


def cut_short_and_kill_late(model):
    """vLLM kills the engine right after SIGTERM. On a busy host, the engine gets to act between."""
    preload_vllm()
    from vllm.v1.utils import kill_process_tree

    def kill_late(pid):
        time.sleep(2)
        kill_process_tree(pid)

    with mock.patch("vllm.v1.utils.kill_process_tree", kill_late):
        return cut_short(model)


def test_requests_that_the_engine_aborts_itself_get_an_error(lab):
    assert lab(cut_short_and_kill_late, tiny_model("llama")) == [503] * REQUESTS


def test_requests_that_outlast_the_timeout_get_an_error(lab):
    assert lab(cut_short, tiny_model("llama"), "--shutdown-timeout=1") == [503] * REQUESTS


def drain(model, patched):
    preload_vllm()
    with (
        forced("shutdown_ends_requests", patched),
        terminated_under_load(model, "--shutdown-timeout=100") as (server, endings),
    ):
        wait_until(lambda: "draining" in server.log.read_text().lower(), 60, "the drain")
        late = ending(post(server, BODY))
        if patched:  # without it, older releases end a stream with no event at all
            assert ending(post(server, BODY | {"stream": True})) == late
        server.slow.unlink()
    return endings, late


@pytest.mark.parametrize(("patched", "refusal"), [(True, 503), (False, "abort")])
def test_running_requests_finish_in_time_and_only_the_patch_refuses_new_ones(lab, patched, refusal):
    assert lab(drain, tiny_model("llama"), patched) == (["length"] * REQUESTS, refusal)

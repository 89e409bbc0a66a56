"""Real prefillers and decoders of a hybrid model are killed, frozen and abandoned mid-transfer."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from itertools import count

import httpx
import pytest

from tests.support.lab import laboratory
from tests.support.server import wait_until
from tests.support.split import TIMEOUT, TINY, alone, assert_same_answer, cluster, complete, post
from tests.support.tiny_models import tiny_model
from tests.support.truth import random_prompts

pytestmark = pytest.mark.version_sensitive

(PROMPT,) = random_prompts(150)


class Site:
    """One prefiller, and a decoder for each load-failure policy with a proxy of its own."""

    current = None

    def __init__(self, model):
        self.stack, self._salts = ExitStack(), count()
        servers = self.stack.enter_context(cluster())
        quick = {"kv_connector_extra_config": {"timeout": TIMEOUT}}
        self.prefiller = servers.prefiller(model, *TINY, **quick)
        self.decoders = {
            policy: servers.decoder(model, *TINY, kv_load_failure_policy=policy, **quick)
            for policy in ("recompute", "fail")
        }
        self.proxies = {
            policy: servers.proxy(self.prefiller, decoder)
            for policy, decoder in self.decoders.items()
        }
        self.expected = alone(self.prefiller, PROMPT)
        Site.current = self

    def body(self):
        return {"prompt": PROMPT, "cache_salt": f"salt-{next(self._salts)}"}

    def assert_right_answer(self, policy):
        assert_same_answer(complete(self.proxies[policy], **self.body()), self.expected)

    def assert_recovers(self, policy):
        """All blocks come back, and then a prompt again arrives by transfer and is right."""
        decoder, name = self.decoders[policy], "layerwise_wait_seconds_count"
        for instance in (decoder, self.prefiller):
            instance.await_idle()
        before = decoder.metric(name)

        def transfers():
            # A proxy takes an instance back at its next health check.
            response = post(self.proxies[policy], self.body())
            if response.is_success:
                assert response.json()["choices"][0]["token_ids"] == self.expected[0]
            return decoder.metric(name) > before

        wait_until(transfers, 60, "a transfer")
        self.assert_right_answer(policy)


def open_site(model):
    Site(model)


def at_site(scenario, *arguments):
    try:
        scenario(Site.current, *arguments)
    except BaseException as failure:
        for one in (Site.current.prefiller, *Site.current.decoders.values()):
            lines = [line for line in one.log.read_text().splitlines() if "HTTP/1.1" not in line]
            failure.add_note("\n".join([one.log.name, *lines[-15:]]))
        raise


@pytest.fixture(scope="module")
def run():
    with laboratory() as call:
        call(open_site, tiny_model("qwen3.5"))
        yield lambda *arguments: call(at_site, *arguments)


def follow_each_policy(site, action, reason):
    """The prefiller does `action` to itself, while it sends to both decoders."""
    failures = {p: one.metric("layerwise_failures_total") for p, one in site.decoders.items()}
    for policy in site.decoders:
        site.prefiller.inject(action, site.prefiller)
        if policy == "recompute":
            site.assert_right_answer(policy)
        else:
            response = post(site.proxies[policy], site.body())
            assert response.status_code >= 500, response.text
            assert "KV transfer" in response.text, response.text
            assert reason in response.text, response.text
        site.decoders[policy].await_metric("layerwise_failures_total", failures[policy] + 1)
        if action == "SIGSTOP":
            site.prefiller.process.signal(signal.SIGCONT)  # and its write lands after all
        elif action == "SIGKILL":
            site.decoders[policy].await_idle()
            site.prefiller.process.kill()
            site.prefiller.start()
            site.prefiller.await_health()
        for either in site.decoders:
            site.assert_recovers(either)


@pytest.mark.parametrize(
    ("action", "reason"), [("fail", "an injected fault"), ("SIGSTOP", ""), ("SIGKILL", "")]
)
def test_a_failing_prefiller_means_a_recomputation_or_an_error(run, action, reason):
    run(follow_each_policy, action, reason)


def fail_a_stream(site):
    site.prefiller.inject("fail")
    response = post(site.proxies["fail"], site.body() | {"stream": True})
    assert "The KV transfer failed" in response.text, response.text
    assert "an injected fault" in response.text, response.text
    site.assert_recovers("fail")


def test_a_stream_is_told_why_its_transfer_failed(run):
    run(fail_a_stream)


def lose_the_decoder(site, action):
    decoder, failures = (
        site.decoders["recompute"],
        site.prefiller.metric("layerwise_failures_total"),
    )
    site.prefiller.inject(action, decoder)
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(post, site.proxies["recompute"], site.body())
        site.prefiller.await_metric("layerwise_failures_total", failures + 1)
        site.prefiller.await_idle()
        site.assert_right_answer("fail")
        if action == "SIGSTOP":
            decoder.process.signal(signal.SIGCONT)
        response = asking.result()
    if response.is_success:
        assert response.json()["choices"][0]["token_ids"] == site.expected[0]
    else:
        assert response.status_code >= 500, response.text
    if action == "SIGKILL":
        decoder.process.kill()
        decoder.start()
        decoder.await_health()
    site.assert_recovers("recompute")


@pytest.mark.parametrize("action", ["SIGSTOP", "SIGKILL"])
def test_a_prefiller_outlives_its_decoder(run, action):
    run(lose_the_decoder, action)


def hang_up(site):
    proxy, sides = site.proxies["fail"], (site.prefiller, site.decoders["fail"])
    failures = [side.metric("layerwise_failures_total") for side in sides]

    def leave_after(milliseconds):
        with suppress(httpx.TimeoutException):
            body = {**site.body(), "stream": milliseconds % 2 == 0, "max_tokens": 2}
            client.post(f"{proxy.url}/v1/completions", json=body, timeout=milliseconds / 1000)

    with httpx.Client() as client, ThreadPoolExecutor(4) as pool:
        list(pool.map(leave_after, range(1, 101)))  # at every stage of a transfer
    site.assert_recovers("fail")

    site.prefiller.slow.touch()  # the decoder surely waits for it
    with pytest.raises(httpx.TimeoutException):
        post(proxy, site.body(), timeout=0.4)
    site.prefiller.slow.unlink()
    site.assert_recovers("fail")

    site.prefiller.inject("delay", after=0)
    with closing(HTTPConnection(proxy.url.removeprefix("http://"))) as leaving:
        headers = {"Content-Type": "application/json"}
        leaving.request("POST", "/v1/completions", json.dumps(site.body()), headers)
        wait_until(lambda: not site.prefiller.fault.exists(), 60, "the delayed write")
    site.assert_recovers("fail")

    body = {**site.body(), "stream": True, "max_tokens": 100, "ignore_eos": True}
    with httpx.stream("POST", f"{proxy.url}/v1/completions", json=body, timeout=60) as stream:
        assert next(stream.iter_lines()).startswith("data:")
    site.assert_recovers("fail")
    assert [side.metric("layerwise_failures_total") for side in sides] == failures


def test_disconnects_before_during_and_after_a_transfer_count_as_no_failure(run):
    run(hang_up)


def terminate(site, side):
    proxy = site.proxies["fail"]
    stopped = site.prefiller if side == "prefiller" else site.decoders["fail"]
    stopped.slow.touch()
    with ThreadPoolExecutor(8) as pool:
        bodies = [site.body() | {"stream": i % 2 == 0, "max_tokens": 100} for i in range(8)]
        asking = [pool.submit(post, proxy, body) for body in bodies]
        wait_until(lambda: stopped.metric("num_requests_running"), 60, "a running request")
        os.kill(stopped.process.pid, signal.SIGTERM)
        for each in asking:
            text = each.result().text
            assert re.search(r'"error":|"finish_reason":"(length|abort)"', text), text
    wait_until(lambda: not stopped.process.is_alive(), 60, "the server to exit")
    stopped.slow.unlink()
    stopped.process.kill()
    stopped.start()
    stopped.await_health()
    site.assert_recovers("fail")


@pytest.mark.parametrize("side", ["prefiller", "decoder"])
def test_sigterm_ends_every_request_and_the_server(run, side):
    run(terminate, side)


def wait_for_a_late_layer(site):
    site.prefiller.inject("delay")
    site.assert_right_answer("fail")
    assert not site.prefiller.fault.exists()
    time.sleep(10)
    site.assert_right_answer("fail")


def test_a_delayed_layer_and_ten_idle_seconds(run):
    run(wait_for_a_late_layer)


def present_a_made_up_ticket(site):
    forged = {"kv_transfer_params": {"layerwise_ticket": "made-up"}}
    assert_same_answer(complete(site.decoders["fail"], **site.body(), **forged), site.expected)
    assert post(site.prefiller, site.body() | forged).is_success
    site.assert_recovers("fail")


def test_a_ticket_that_no_proxy_opened_moves_nothing_and_leaks_nothing(run):
    run(present_a_made_up_ticket)

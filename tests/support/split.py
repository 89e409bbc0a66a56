"""Real prefillers, decoders and proxies. Use them only inside `laboratory()`."""

import json
import os
import secrets
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from backend_plugin.transfer.channel import Address, TransferError
from backend_plugin.transfer.hosts import bare_host
from tests.support.lab import Forked, preload_vllm, run_vllm
from tests.support.server import BIN, Server, free_port, wait_until

TIMEOUT = 4  # for a silent peer
TINY = (
    "--skip-tokenizer-init",
    "--block-size=16",
    "--max-model-len=256",
    "--max-num-batched-tokens=56",
)
_COMMON = ("--dtype=float32", "--max-num-seqs=8", "--max-model-len=512")
_SLOW_STEP_SECONDS = 0.25
_START_SECONDS, _ANSWER_SECONDS = 300, 120


class Instance(Server):
    """A `vllm serve` that can be started again on the same ports. Without a role, it is plain."""

    def __init__(self, folder, role, model, flags, program=None, host="127.0.0.1", **transfer):
        port = free_port()
        super().__init__(f"http://{Address(bare_host(host), port)}", folder / f"{role}-{port}.log")
        config = {
            "kv_connector": "MooncakeLayerwiseConnector",
            "kv_role": role,
            "kv_port": free_port(),
            **transfer,
        }
        self.arguments = ["serve", model, *_COMMON, *flags, f"--port={port}"]
        self.arguments += [f"--host={bare_host(host)}"]
        if role:
            self.arguments += ["--kv-transfer-config", json.dumps(config)]
        self.slow = folder / f"slow-{port}"  # every step is slow while this file exists
        self._host = host
        self.fault, self._program = folder / f"fault-{port}", program
        self.start()

    def start(self):
        self.process = Forked(self.log, self._run)

    def _run(self):
        os.environ.update(OMP_NUM_THREADS="1", VLLM_HOST_IP=self._host)
        if self._program:
            os.execv(self._program, [self._program, *self.arguments])
        _obey_faults(self.fault)
        _slow_down_while_exists(self.slow)
        run_vllm(*self.arguments)

    def await_health(self):
        await_health(self)
        assert "Serving on the" in self.log.read_text(), "our platform is not the active one"

    def inject(self, action, target=None, after=2):
        """Have this prefiller act once, before it writes the piece that follows `after` others."""
        group = target.process.pid if target else None
        self.fault.write_text(json.dumps({"action": action, "group": group, "after": after}))

    def await_idle(self):
        """No request is left, and every block is back."""
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(self.metric, names)), 60, f"blocks in {self.log}")

    def await_metric(self, name, value):
        wait_until(lambda: self.metric(name) == value, 60, f"{name} to be {value} in {self.log}")


def _obey_faults(path):
    from backend_plugin.transfer.mooncake import MooncakeTransport

    write = MooncakeTransport.write

    def faulty(*arguments):
        if path.exists():
            fault = json.loads(path.read_text())
            path.unlink()
            if fault["after"]:
                path.write_text(json.dumps({**fault, "after": fault["after"] - 1}))
            elif fault["action"] == "fail":
                raise TransferError("an injected fault")
            elif fault["action"] == "delay":
                time.sleep(TIMEOUT / 3)
            else:
                os.killpg(fault["group"], signal.Signals[fault["action"]])
        write(*arguments)

    MooncakeTransport.write = faulty


def _slow_down_while_exists(path):
    from vllm.v1.core.sched.scheduler import Scheduler

    schedule = Scheduler.schedule

    def slowly(*arguments, **keywords):
        if path.exists():
            time.sleep(_SLOW_STEP_SECONDS)
        return schedule(*arguments, **keywords)

    Scheduler.schedule = slowly


class Proxy:
    def __init__(self, folder, prefillers, decoders, host="127.0.0.1"):
        port = free_port()
        self.url = f"http://{Address(bare_host(host), port)}"
        self.log = folder / f"proxy-{port}.log"
        command = [str(BIN / "backend-plugin"), "proxy", f"--host={host}", f"--port={port}"]
        command += [f"--prefill={one.url}" for one in prefillers]
        command += [f"--decode={one.url}" for one in decoders]
        self.process = Forked(self.log, os.execv, command[0], command)
        await_health(self)


def await_health(server):
    def healthy():
        assert server.process.is_alive(), server.log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{server.url}/health").is_success

    wait_until(healthy, _START_SECONDS, server.log.name)


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack

    def prefiller(self, model, *flags, **settings):
        return self._own(Instance(self._folder, "kv_producer", model, flags, **settings))

    def decoder(self, model, *flags, **settings):
        return self._own(Instance(self._folder, "kv_consumer", model, flags, **settings))

    def plain(self, model, *flags):
        return self._own(Instance(self._folder, None, model, flags))

    def proxy(self, prefiller, decoder, **settings):
        for instance in (prefiller, decoder):
            instance.await_health()
        return self._own(Proxy(self._folder, [prefiller], [decoder], **settings))

    def _own(self, server):
        self._stack.callback(lambda: server.process.kill())
        return server


@contextmanager
def cluster():
    preload_vllm()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        try:
            yield Cluster(Path(folder), stack)
        except BaseException as failure:
            for log in Path(folder).glob("*.log"):
                lines = [line for line in log.read_text().splitlines() if " INFO " not in line]
                failure.add_note("\n".join([f"== {log.name}", *lines[-40:]]))
            raise


def post(server, body, route="completions", timeout=_ANSWER_SECONDS):
    body = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, **body}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return httpx.post(f"{server.url}/v1/{route}", json=body, timeout=timeout)


def complete(server, prompt, **settings):
    """The tokens and their logprobs."""
    response = post(server, {"prompt": prompt, "logprobs": 0, **settings})
    assert response.is_success, response.text
    choice = response.json()["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def alone(instance, prompt, **settings):
    """One engine's answer. The salt keeps its prefix cache out of the test."""
    return complete(instance, prompt, cache_salt=secrets.token_hex(8), **settings)


def assert_same_answer(actual, expected):
    assert actual[0] == expected[0], (actual, expected)
    worst = max(abs(a - b) for a, b in zip(actual[1], expected[1], strict=True))
    assert worst <= 1e-3, worst

"""`backend-plugin proxy` and the example that starts it, as real processes."""

import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import aiohttp
import psutil
import pytest

from backend_plugin.cli.main import main
from backend_plugin.transfer.channel import Address
from examples.split_serving import halves
from tests.support.dependencies import PYPROJECT, link_only
from tests.support.proxy import (
    HOST,
    TOKEN,
    asynchronous,
    next_event,
    reserved_port,
    stand_ins,
    until,
)
from tests.support.tools import ROOT, require_tool


@asynccontextmanager
async def python(*arguments, log, path=ROOT):
    variables = {"BACKEND_PLUGIN_TRANSFER_TOKEN": TOKEN, "PYTHONPATH": str(path)}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=output, stderr=output, env=os.environ | variables
        )

    async def logged(pattern):
        while True:
            running = process.poll() is None
            if found := re.search(pattern, log.read_text()):
                return found
            assert running, log.read_text()
            await asyncio.sleep(0.02)

    try:
        yield process, logged
    finally:
        process.terminate()
        process.wait()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--decode=127.0.0.1:{port}", "is not an instance's URL"),
        ("--decode=ftp://127.0.0.1:{port}", "must start with http://"),
        ("--decode=http://", "is not an instance's URL"),
        ("--decode=http://127.0.0.1:99999", "is not an instance's URL"),
        ("--decode=http://127.0.0.1:{port}/v1", "nothing may follow the port"),
        ("--decode=http://127.0.0.1:{port}?a=b", "nothing may follow the port"),
        ("--decode=http://me:hunter2@127.0.0.1:{port}", "cannot hold a user or password"),
        ("--decode=HTTP://127.0.0.1:{port}/", "is given twice"),
        ("--decode=http://::1:{port}", "or http://[::1]:8101"),
        ("--host=", "--host is empty"),
        ("--host=[]", "--host is empty"),
        ("--shutdown-timeout=-1", "--shutdown-timeout must be finite and at least 0"),
        ("--port=65536", "--port must be from 0 to 65535"),
        ("--max-body-bytes=0", "--max-body-bytes must be positive"),
        ("--request-timeout=inf", "--request-timeout must be positive and finite"),
        ("--health-interval=nan", "--health-interval must be positive"),
    ],
)
def test_bad_options_stop_start_up(flag, message, capsys):
    with reserved_port() as port, reserved_port() as other:
        good = ["--port=0", f"--prefill=http://{HOST}:{port}", f"--decode=http://{HOST}:{other}"]
        assert main(["proxy", *good, flag.format(port=port)]) == 2
    said = capsys.readouterr().err
    assert message in said
    assert "hunter2" not in said


@asynchronous
async def test_the_command_serves_on_loopback_without_torch_and_drains_on_a_signal(tmp_path):
    command = ["-X", "importtime", require_tool("backend-plugin"), "proxy"]
    log = tmp_path / "log"
    async with (
        stand_ins() as c,
        python(*command, "--port=0", *c.flags, log=log) as (process, logged),
    ):
        port = int((await logged(r"listening on http://127\.0\.0\.1:(\d+)\n"))[1])
        sockets = psutil.Process(process.pid).net_connections()
        assert [each.laddr for each in sockets if each.status == "LISTEN"] == [(HOST, port)]

        async with python(*command[2:], f"--port={port}", *c.flags, log=tmp_path / "2") as second:
            await second[1](f"backend-plugin: Cannot listen on {HOST}:{port}")

        c.address = Address(HOST, port)
        await c.connect()
        c.decoder.may_finish.clear()
        response = await c.post(stream=True)
        assert (await next_event(response))["cache_from"] == c.prefiller.url
        process.terminate()
        await logged("Stopping")
        c.decoder.may_finish.set()
        assert [await next_event(response) for _ in range(2)] == [{"last": True}, "[DONE]"]
        assert await asyncio.to_thread(process.wait) == 0
    imported = set(re.findall(r"import time:.*\| +(\w+)", log.read_text()))
    assert "aiohttp" in imported
    assert not imported & {"torch", "vllm"}
    assert "Traceback" not in log.read_text()


@asynchronous
async def test_the_command_serves_where_only_its_dependency_group_is_installed(tmp_path):
    packages = link_only(PYPROJECT["dependency-groups"]["proxy"], tmp_path / "packages")
    alone = partial(python, "-S", log=tmp_path / "log", path=packages)
    for absent in ("numpy", "torch", "vllm"):
        async with alone("-c", f"import {absent}") as (_, logged):
            await logged(f"No module named '{absent}'")

    command = [require_tool("backend-plugin"), "proxy", "--port=0"]
    async with stand_ins() as c, alone(*command, *c.flags) as (_, logged):
        c.address = Address(HOST, int((await logged(r"listening on .*:(\d+)\n"))[1]))
        await c.connect()
        assert (await c.complete())["cache_from"] == c.prefiller.url


@asynchronous
async def test_requests_that_outlast_the_shutdown_timeout_get_an_error(tmp_path):
    command = [require_tool("backend-plugin"), "proxy", "--port=0", "--shutdown-timeout=0.2"]
    async with (
        stand_ins() as c,
        python(*command, *c.flags, log=tmp_path / "log") as (process, logged),
    ):
        c.address = Address(HOST, int((await logged(r"listening on .*:(\d+)\n"))[1]))
        await c.connect()
        uploaded, uploading = await asyncio.open_connection(HOST, c.address.port)
        c.stack.callback(uploading.close)
        uploading.write(
            b"POST /v1/completions HTTP/1.1\r\nHost: p\r\nContent-Type: application/json\r\n"
            b"Content-Length: 9\r\n\r\n{"
        )
        c.decoder.may_finish.clear()
        flowing = await c.post(stream=True)
        await next_event(flowing)
        c.decoder.may_start.clear()
        waiting = asyncio.gather(*(c.error(503, stream=stream) for stream in (False, True)))
        await until(lambda: len(c.decoder.requests) == 3)

        process.terminate()
        assert all("--shutdown-timeout" in message for message in await waiting)
        assert (await next_event(flowing))["error"]["code"] == 503
        assert await flowing.content.read() == b"data: [DONE]\n\n"
        assert b" 503 " in await uploaded.readline()
        assert await asyncio.to_thread(process.wait) == 0
        await until(lambda: {seen.outcome for seen in c.decoder.requests} == {"aborted"})
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_the_example_keeps_hyperthreads_together(tmp_path):
    for cpu in range(6):
        (topology := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 3},{cpu % 3 + 3}\n")
    assert halves(range(6), tmp_path) == ([0, 3, 1, 4], [2, 5])
    assert halves({0, 3}, tmp_path) == ([0], [3])
    assert halves({4}, tmp_path) == ([4], [4])
    assert halves({6, 7, 8, 9}, tmp_path) == ([6, 7], [8, 9])


@pytest.mark.parametrize("ending", ["Ctrl-C", "death"])
@asynchronous
async def test_the_example_starts_all_three_and_leaves_none(ending, tmp_path):
    (tmp_path / "backend-plugin").symlink_to(require_tool("backend-plugin"))
    vllm = tmp_path / "vllm"
    vllm.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tests.support.proxy "$@"\n')
    vllm.chmod(0o755)
    example = (
        "from examples import split_serving as example; "
        f"example.PROGRAMS = example.Path({str(tmp_path)!r}); example.main()"
    )
    with ExitStack() as stack:
        names = ("port", "prefill-port", "decode-port", "prefill-kv-port", "decode-kv-port")
        ports = {name: stack.enter_context(reserved_port()) for name in names}
        flags = [f"--model={tmp_path}", *(f"--{name}={port}" for name, port in ports.items())]
        async with python("-c", example, *flags, log=tmp_path / "log") as (process, logged):
            await logged("Mooncake listens on all interfaces")
            _, url, _, _, _, body = shlex.split((await logged("(curl .*)\n"))[1])
            async with aiohttp.request("POST", url, json=json.loads(body)) as response:
                assert (await response.json())["decoder"].endswith(f":{ports['decode-port']}")

            children = psutil.Process(process.pid).children()
            assert len(children) == 3
            sides = {"prefill": "kv_producer", "decode": "kv_consumer"}
            for (side, role), cpus in zip(
                sides.items(), halves(os.sched_getaffinity(0)), strict=True
            ):
                engine = json.loads((tmp_path / f"{role}.json").read_text())
                assert engine["cpus"] == sorted(cpus)
                assert " ".join(engine["arguments"]) == (
                    f"serve {tmp_path} --port {ports[f'{side}-port']} --kv-transfer-config "
                    f'{{"kv_connector":"MooncakeLayerwiseConnector","kv_role":"{role}",'
                    f'"kv_port":{ports[f"{side}-kv-port"]}}}'
                )

            if ending == "death":
                os.kill(engine["pid"], signal.SIGKILL)
                await logged("The decoder exited with status -9")
            else:
                process.send_signal(signal.SIGINT)
            assert await asyncio.to_thread(process.wait) == (ending == "death")
            assert not any(child.is_running() for child in children)

"""One process in a private network, for a whole test module, that forks real servers.

Importing vLLM is most of a server's start-up, so it is done once.
"""

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import Client, Listener
from pathlib import Path
from unittest import mock

from tests.support.namespaces import in_own_network, portable, require_namespaces

_LIFETIME_SECONDS = 3000
_PRELOADED = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.core",
    "vllm.v1.core.sched.scheduler",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.qwen3_5",
    "backend_plugin.host.worker",
    "backend_plugin.host.connector.connector",
    "backend_plugin.host.layers.recurrent",
)


@contextmanager
def laboratory():
    """Yields `call(function, *arguments)`, which runs a module-level function in that process."""
    require_namespaces()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        door = f"{folder}/door"
        with Listener(door) as listener:
            running = pool.submit(in_own_network, _take_calls, door, timeout=_LIFETIME_SECONDS)
            with listener.accept() as connection:

                def call(function, *arguments):
                    # `send` would share a tensor's memory, which fails across namespaces.
                    connection.send_bytes(pickle.dumps((function, arguments)))
                    result, failure = connection.recv()
                    if failure is not None:
                        raise failure
                    return result

                yield call
            running.result()


def _take_calls(door):
    with Client(door) as connection, suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((function(*arguments), None))
            except BaseException as failure:
                connection.send((None, portable(failure)))


class Forked:
    """`function` in a process group of its own, with its output in `log`."""

    def __init__(self, log, function, *arguments):
        self.log = Path(log)
        self.log.write_text("")
        fork = multiprocessing.get_context("fork")
        self._process = fork.Process(target=self._run, args=(function, arguments))
        self._process.start()
        self.pid = self._process.pid

    def _run(self, function, arguments):
        os.setsid()
        output = os.open(self.log, os.O_WRONLY | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(output, stream)
        function(*arguments)

    def is_alive(self):
        return self._process.is_alive()

    def signal(self, number):
        os.killpg(self.pid, number)

    def kill(self):
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self._process.kill()  # in case it has no group yet
        self._process.join()


def preload_vllm():
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for module in _PRELOADED:
        # Qwen3.5 needs torchvision, which the Ascend device's environment lacks.
        if "qwen3_5" not in module or find_spec("torchvision"):
            importlib.import_module(module)
    gc.freeze()


def run_vllm(*arguments):
    """The `vllm` command, in this process."""
    from vllm.entrypoints.cli.main import main

    from tests.support.engine import inspect_in_process

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    sys.argv = ["vllm", *arguments]
    # vLLM has looked for a GPU while it was preloaded, and would take that for having used one.
    with inspect_in_process(), mock.patch("torch.cuda._is_in_bad_fork", return_value=False):
        main()

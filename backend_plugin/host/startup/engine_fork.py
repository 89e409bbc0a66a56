"""Has `vllm serve` fork its engine, as `LLM` does, so that vLLM is imported only once."""

import os
import signal
import socket
import sys
from argparse import Namespace
from functools import partial
from typing import Any

from vllm.platforms.interface import in_wsl

from backend_plugin.compat.patching import rebind
from backend_plugin.core.device import Device
from backend_plugin.system.forks import START_METHOD, openmp_can_pause, start_method_was_given

_COMMAND = "vllm.entrypoints.cli.serve"
# Its `run_server` runs one API server. With several, vLLM sets them up elsewhere, and spawns.
_SINGLE_SERVER = "vllm.entrypoints.launchers.api_server.entry"


def fork_engine_of_server(device: Device) -> None:
    """Does nothing outside vLLM's command line, or if the user has chosen a start method."""
    is_safe = device.torch_device.type == "cpu" and device.capabilities.shares_host_memory
    if _COMMAND not in sys.modules or start_method_was_given():
        return
    if not is_safe or not openmp_can_pause() or in_wsl():
        return
    server = sys.modules[_SINGLE_SERVER]
    set_up = server.setup_server

    def set_up_for_fork(arguments: Namespace, **options: Any) -> tuple[str, socket.socket]:
        address, listener = set_up(arguments, **options)
        if not _needs_spawn(arguments):
            os.environ[START_METHOD] = "fork"
            os.register_at_fork(after_in_child=partial(_let_go_of_server, listener))
        return address, listener

    rebind("forked_engine", server, setup_server=set_up_for_fork)


def _needs_spawn(arguments: Namespace) -> bool:
    """vLLM insists on it with the NUMA flags, and Ray's client does not survive a fork."""
    uses_ray = "ray" in (arguments.distributed_executor_backend, arguments.data_parallel_backend)
    binds = arguments.numa_bind or arguments.numa_bind_nodes or arguments.numa_bind_cpus
    return bool(uses_ray or binds)


def _let_go_of_server(listener: socket.socket) -> None:
    # An engine that outlived its server would keep the port, and let connections wait for ever.
    listener.close()
    # The server's event loop would take the engine's signals for its own.
    signal.set_wakeup_fd(-1)
    # Older releases give the engine handlers of its own only after it has loaded the model.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

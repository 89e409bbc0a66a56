"""The thread and event loop on which transfers run, so that they never block the engine."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from backend_plugin.core.errors import PluginError
from backend_plugin.system.openmp import torchs_openmp
from backend_plugin.transfer.channel import Address, Channel, listen
from backend_plugin.transfer.staging import MAX_BUFFERS

_CLOSE_SECONDS = 5


class Background:
    def __init__(self, token: str, timeout: float) -> None:
        self.token, self.timeout = token, timeout
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(MAX_BUFFERS, "kv-write"))
        self._servers: list[asyncio.Server] = []
        self._thread = threading.Thread(target=self._run, name="kv-transfer", daemon=True)
        self._thread.start()

    def soon(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._loop.call_soon_threadsafe(function, *arguments)

    def listen(self, host: str, port: int, serve: Callable[[Channel], Awaitable[None]]) -> Address:
        """Accepts control connections, and returns their address. Port 0 picks a free port."""
        opening = listen(host, port, self.token, self.timeout, serve)
        try:
            server = asyncio.run_coroutine_threadsafe(opening, self._loop).result()
        except (OSError, UnicodeError) as error:
            raise PluginError(
                f"The KV connector cannot listen on {Address(host, port)}: {error}. Choose "
                "another kv_port, or set VLLM_HOST_IP to an address of this machine."
            ) from None
        self._servers.append(server)
        return Address(host, server.sockets[0].getsockname()[1])

    def close(self) -> None:
        if self._thread.is_alive():
            self.soon(self._loop.stop)
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        # Tensor copies here must be single-threaded, or a second OpenMP team would compete with
        # the model's for its cores. OpenMP is told directly, because torch.set_num_threads would
        # also change the default of every later thread. torch sets a thread's count on first use,
        # so that must happen first.
        torch.get_num_threads()
        if set_threads := getattr(torchs_openmp(), "omp_set_num_threads", None):
            set_threads(1)
        # Leaving the runner cancels every task, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
            for server in self._servers:
                server.close()

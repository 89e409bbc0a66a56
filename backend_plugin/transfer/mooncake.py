"""The Mooncake transfer engine, which reports failures as codes."""

import importlib
import os
import time
from typing import Any, Protocol

from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import logger, warn_once
from backend_plugin.transfer.channel import Address, TransferError
from backend_plugin.transfer.options import TransferOptions

_PENDING, _DONE = 0, 1
_SHORTEST_POLL, _LONGEST_POLL = 1e-4, 0.05


class Transport(Protocol):
    address: Address

    def register(self, address: int, size: int) -> None: ...

    def unregister(self, address: int) -> None: ...

    def write(self, peer: Address, source: int, target: int, size: int, timeout: float) -> None:
        """Blocks. After a TransferError, the bytes may still be read and land at any time."""


def import_mooncake() -> Any:
    try:
        return importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise PluginError(
            f"MooncakeLayerwiseConnector cannot load Mooncake: {error}. Install the plugin's "
            "[mooncake] extra, and the system libraries libibverbs1, libnuma1 and libcurl4."
        ) from error


class MooncakeTransport:
    def __init__(self, host: str, options: TransferOptions) -> None:
        protocol = options.mooncake_protocol
        if protocol == "tcp":
            os.environ["MC_FORCE_TCP"] = "1"  # or it takes RDMA wherever it finds an adapter
        else:
            warn_once("KV transfer over RDMA is untested.")
        os.environ.setdefault("MC_LOG_LEVEL", "WARNING")
        self._engine = import_mooncake().TransferEngine()
        if code := self._engine.initialize(host, "P2PHANDSHAKE", protocol, options.device_name):
            raise PluginError(f"Mooncake could not start {protocol} on {host}: code {code}.")
        self.address = Address(host, self._engine.get_rpc_port())
        logger.warning(
            "Mooncake listens on all interfaces without authentication, on port %d and a data "
            "port. Whoever reaches them can read and change KV data in transit: firewall them.",
            self.address.port,
        )

    def register(self, address: int, size: int) -> None:
        if code := self._engine.register_memory(address, size):
            raise TransferError(f"Mooncake could not register a staging buffer: code {code}")

    def unregister(self, address: int) -> None:
        self._engine.unregister_memory(address)

    def write(self, peer: Address, source: int, target: int, size: int, timeout: float) -> None:
        # Polled, because the blocking call spins on a core that the model needs.
        start = time.monotonic()
        batch = self._engine.transfer_submit_write(str(peer), source, target, size)
        # A batch id is a pointer, which Mooncake would follow even if it is an error code.
        if not 0 < batch < 2**63:
            raise TransferError(f"Mooncake could not reach {peer}")
        while (status := self._engine.transfer_check_status(batch)) == _PENDING:
            if (waited := time.monotonic() - start) > timeout:
                raise TransferError(f"Mooncake's write to {peer} took more than {timeout:g} s")
            time.sleep(min(max(waited / 8, _SHORTEST_POLL), _LONGEST_POLL))
        if status != _DONE:
            raise TransferError(f"Mooncake's write to {peer} failed: code {status}")

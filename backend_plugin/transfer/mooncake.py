"""Writes bytes to a peer through Mooncake's transfer engine, and raises its error codes."""

import ctypes
import importlib
import os
import secrets
import socket
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import logger, warn_once
from backend_plugin.transfer.channel import Address, TransferError
from backend_plugin.transfer.exchange import TransportAddress
from backend_plugin.transfer.hosts import family_of, numeric_host
from backend_plugin.transfer.options import TransferOptions

_PENDING, _DONE = 0, 1
_SHORTEST_POLL, _LONGEST_POLL = 1e-4, 0.05
# How many connections Mooncake keeps open to each TCP data port.
_POOLED_CONNECTIONS = 4


class Transport(Protocol):
    address: TransportAddress

    def register(self, address: int, size: int) -> None: ...

    def unregister(self, address: int) -> None: ...

    def write(self, peer: Address, source: int, target: int, size: int, timeout: float) -> None:
        """Copies `size` bytes from our address `source` to the peer's `target`, and waits.

        A write cannot be cancelled. After a TransferError, it may still happen at any time.
        """


def import_mooncake() -> Any:
    try:
        return importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise PluginError(
            f"MooncakeLayerwiseConnector cannot load Mooncake: {error}. Install the plugin's "
            "[mooncake] extra, and the system libraries libibverbs1, libnuma1 and libcurl4."
        ) from error


@dataclass
class _Route:
    """How Mooncake reaches one process of a peer. A peer that restarts gets a new route."""

    segment: str = ""  # the peer's name in Mooncake
    is_open: bool = False
    opening: threading.Lock = field(default_factory=threading.Lock)


class MooncakeTransport:
    def __init__(self, host: str, options: TransferOptions) -> None:
        self._protocol = protocol = options.mooncake_protocol
        _insist_on_protocol(protocol)
        self._family = _choose_family(host)
        os.environ.setdefault("MC_LOG_LEVEL", "WARNING")
        self._engine = import_mooncake().TransferEngine()
        if code := self._engine.initialize(host, "P2PHANDSHAKE", protocol, options.device_name):
            raise PluginError(_start_failure(host, options, code))
        self.address = TransportAddress(
            host, self._engine.get_rpc_port(), incarnation=secrets.token_hex(8)
        )
        self._routes: dict[Address, _Route] = {}
        self._routes_by_port: Counter[tuple[str, int]] = Counter()
        self._naming = threading.Lock()
        self._probed_byte = ctypes.c_char()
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
        start = time.monotonic()
        segment = self._open_route(peer, target, start + timeout)
        # Polled, because the blocking call spins on a core that the model needs.
        batch = self._engine.transfer_submit_write(segment, source, target, size)
        # A batch id is a pointer, which Mooncake would follow even if it is an error code.
        if not 0 < batch < 2**63:
            raise TransferError(f"Mooncake could not reach {peer}")
        while (status := self._engine.transfer_check_status(batch)) == _PENDING:
            if (waited := time.monotonic() - start) > timeout:
                raise TransferError(f"Mooncake's write to {peer} took more than {timeout:g} s")
            time.sleep(min(max(waited / 8, _SHORTEST_POLL), _LONGEST_POLL))
        if status != _DONE:
            raise TransferError(f"Mooncake's write to {peer} failed: code {status}")

    def _open_route(self, peer: Address, target: int, deadline: float) -> str:
        route = self._routes.setdefault(peer, _Route())
        with route.opening:
            route.segment = route.segment or self._new_segment_name(peer)
            route.is_open = route.is_open or self._flush_pool(route.segment, target, deadline)
        if not route.is_open:
            raise TransferError(f"Mooncake could not reach {peer}")
        return route.segment

    def _new_segment_name(self, peer: Address) -> str:
        """A spelling of the peer's address that Mooncake has not seen.

        Mooncake caches the data port behind each name for ever, which is wrong once the peer has
        restarted. Switching that cache off costs two new connections for every write. So each
        restart adds a zero in front of the port, and the new name makes Mooncake ask again.
        """
        try:
            host = numeric_host(peer.host, self._family)
        except (OSError, UnicodeError) as error:
            raise TransferError(
                f"the prefiller's Mooncake uses IPv{6 if self._family == socket.AF_INET6 else 4}, "
                f"and cannot reach the decoder at {peer}: {error}. Give both sides a "
                "VLLM_HOST_IP of the same IP family"
            ) from None
        with self._naming:
            zeros = "0" * self._routes_by_port[host, peer.port]
            self._routes_by_port[host, peer.port] += 1
        return f"[{host}]:{zeros}{peer.port}" if ":" in host else f"{host}:{zeros}{peer.port}"

    def _flush_pool(self, segment: str, target: int, deadline: float) -> bool:
        """Discards Mooncake's stale connections, and returns whether the peer can be reached.

        Mooncake may still hold connections to an earlier process on the same data port, and each
        of them fails one transfer. One-byte reads use them up. Writes would be unsafe for this,
        because one that seemed to fail could arrive later and overwrite real data.
        """
        if self._protocol != "tcp":
            return True
        landing = ctypes.addressof(self._probed_byte)
        return any(
            time.monotonic() < deadline
            and self._engine.transfer_sync_read(segment, landing, target, 1) == 0
            for _ in range(_POOLED_CONNECTIONS + 1)
        )


def _insist_on_protocol(protocol: str) -> None:
    """Forces the protocol. Otherwise Mooncake uses RDMA if it finds an adapter, and TCP if not."""
    if protocol == "tcp":
        os.environ["MC_FORCE_TCP"] = "1"
        return
    if "MC_FORCE_TCP" in os.environ:
        raise PluginError(
            f'MC_FORCE_TCP would replace the mooncake_protocol "{protocol}" by TCP. Unset it, or '
            'choose "tcp".'
        )
    os.environ["MC_FORCE_HCA"] = "1"
    warn_once("KV transfer over RDMA is untested.")


def _choose_family(host: str) -> socket.AddressFamily:
    """Mooncake's handshakes use a single IP family, which is IPv4 unless a variable is set."""
    try:
        family = family_of(host)
    except (OSError, UnicodeError) as error:
        raise PluginError(
            f"VLLM_HOST_IP is {host!r}, which is neither an address nor a known name: {error}."
        ) from None
    if family == socket.AF_INET6 and "MC_USE_IPV6" not in os.environ:
        if "mooncake.engine" in sys.modules:  # which reads the variable as it loads
            raise PluginError(
                "Other code has loaded Mooncake for IPv4, but VLLM_HOST_IP needs IPv6. "
                "Set MC_USE_IPV6=1."
            )
        os.environ["MC_USE_IPV6"] = "1"
    return socket.AF_INET6 if "MC_USE_IPV6" in os.environ else socket.AF_INET


def _start_failure(host: str, options: TransferOptions, code: int) -> str:
    protocol = options.mooncake_protocol
    failure = f'Mooncake could not start the mooncake_protocol "{protocol}" on {host}: code {code}.'
    if protocol == "tcp":
        return (
            f"{failure} It needs two free ports from MC_MIN_RPC_PORT to MC_MAX_RPC_PORT, and those "
            "of a process that has ended stay busy for a minute."
        )
    wanted = f" among {options.device_name}" if options.device_name else ""
    return (
        f"{failure} It needs an active RDMA adapter{wanted}, which `ibv_devinfo` would list. "
        'Without one, choose "tcp".'
    )

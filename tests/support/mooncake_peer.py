"""A decoder's Mooncake in a process of its own. Use it only in a private network."""

import ctypes
import json
import mmap
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil

from backend_plugin.transfer.exchange import TransportAddress
from backend_plugin.transfer.mooncake import MooncakeTransport, import_mooncake
from backend_plugin.transfer.options import TransferOptions

PORTS = range(20000, 20003)
SIZE = 2**20


def registered_buffer(transport):
    pages = mmap.mmap(-1, SIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    transport.register(address, SIZE)
    return pages, address


@contextmanager
def peer(host, ports=()):
    """Yields its address, its buffer's, and a function that reads the bytes in that buffer.

    `ports` are its RPC port and its data port, from PORTS.
    """
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, host, *map(str, ports)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={name: value for name, value in os.environ.items() if not name.startswith("MC_")},
    )

    def read():
        os.write(process.stdin.fileno(), b"\n")
        return json.loads(process.stdout.readline())

    with process:
        port, incarnation, buffer = json.loads(process.stdout.readline())
        yield TransportAddress(host, port, incarnation), buffer, read


def _serve(host, ports):
    transport = MooncakeTransport(host, TransferOptions())
    listening = {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    address = transport.address
    if ports and [address.port, *listening - {address.port}] != ports:
        os.kill(os.getpid(), signal.SIGKILL)
    pages, buffer = registered_buffer(transport)
    print(json.dumps([address.port, address.incarnation, buffer]), flush=True)
    for _ in sys.stdin:
        print(json.dumps(sorted(set(pages[:]))), flush=True)
    os._exit(0)


def _serve_on(host, *ports):
    """Mooncake picks its ports at random, so this tries until it picks the wanted ones."""
    if ports:
        os.environ.update(MC_MIN_RPC_PORT=str(PORTS[0]), MC_MAX_RPC_PORT=str(PORTS[-1]))
        import_mooncake()  # once for all tries
    for _ in range(200):
        if not os.fork():
            _serve(host, list(map(int, ports)))
        if os.wait()[1] != signal.SIGKILL:
            return


if __name__ == "__main__":
    _serve_on(*sys.argv[1:])

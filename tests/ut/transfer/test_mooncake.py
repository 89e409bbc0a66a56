"""Real Mooncake, between processes: IP families, restarts and protocols.

Mooncake reads its variables once, so each test has a process and a private network of its own.
"""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from backend_plugin.core.errors import PluginError
from backend_plugin.transfer.channel import TransferError
from backend_plugin.transfer.mooncake import MooncakeTransport, import_mooncake
from backend_plugin.transfer.options import TransferOptions
from tests.support.mooncake_peer import PORTS, SIZE, peer, registered_buffer
from tests.support.namespaces import in_own_network
from tests.support.server import wait_until


def send(transport, value, host, ports=()):
    """What a new peer holds after writes that use every pooled connection."""
    pages, source = registered_buffer(transport)
    pages[:] = bytes([value]) * SIZE
    with peer(host, ports) as (address, target, read), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: transport.write(address, source, target, SIZE, 20), range(32)))
        transport.unregister(source)
        return read()


def send_between(own_host, peer_hosts, hosts_file):
    # Not ::1, which the resolver would turn into 127.0.0.1 for a caller that wants IPv4.
    subprocess.run(["ip", "address", "add", "fd00::6", "dev", "lo", "nodad"], check=True)
    hosts_file.write_text("fd00::6 six.test both.test\n127.0.0.1 both.test\n")
    subprocess.run(["mount", "--bind", hosts_file, "/etc/hosts"], check=True)
    transport = MooncakeTransport(own_host, TransferOptions())
    return [send(transport, 7, host) for host in peer_hosts]


@pytest.mark.parametrize(
    ("own_host", "peer_hosts"),
    [("six.test", ["six.test", "127.0.0.1"]), ("both.test", ["both.test"])],
)
def test_a_name_may_have_addresses_of_either_family(own_host, peer_hosts, tmp_path):
    held = in_own_network(send_between, own_host, peer_hosts, tmp_path / "hosts")
    assert held == [[7]] * len(peer_hosts)


def test_a_peer_that_ipv4_cannot_reach_is_explained(tmp_path):
    with pytest.raises(TransferError, match=r"uses IPv4.*\[::1\].*same IP family"):
        in_own_network(send_between, "127.0.0.1", ["::1"], tmp_path / "hosts")


def is_free(port):
    with socket.socket(socket.AF_INET6) as probe:
        try:
            probe.bind(("::", port))
        except OSError:
            return False
    return True


def send_across_restarts():
    # In this private network, a dead process's ports come free in a second and not a minute.
    for name, value in (("tcp_fin_timeout", "1"), ("tcp_max_tw_buckets", "0")):
        Path("/proc/sys/net/ipv4", name).write_text(value)
    transport, held = MooncakeTransport("127.0.0.1", TransferOptions()), []
    first, second, third = PORTS
    for value, ports in enumerate([(first, second), (first, third), (first, third)], start=1):
        wait_until(lambda ports=ports: all(map(is_free, ports)), 90, "the old ports")
        held += send(transport, value, "127.0.0.1", ports)
    return held


def test_a_peer_that_restarts_on_its_rpc_port_or_on_both_ports_gets_the_first_write():
    assert in_own_network(send_across_restarts) == [1, 2, 3]


def start(host, options):
    MooncakeTransport(host, TransferOptions.parse(options))


def start_on_ipv6_too_late():
    import_mooncake()
    start("::1", {})


def test_a_mooncake_that_was_loaded_for_ipv4_is_not_used_for_ipv6():
    with pytest.raises(PluginError, match="Set MC_USE_IPV6=1"):
        in_own_network(start_on_ipv6_too_late)


RDMA = {"mooncake_protocol": "rdma"}


@pytest.mark.parametrize(
    ("host", "options", "variables", "message"),
    [
        ("127.0.0.1", RDMA | {"device_name": "absent0"}, {}, '"rdma".*RDMA adapter among absent0'),
        ("127.0.0.1", RDMA, {"MC_FORCE_TCP": "1"}, 'MC_FORCE_TCP would replace.*"rdma"'),
        ("a..b", {}, {}, "VLLM_HOST_IP is 'a..b'"),
    ],
)
def test_what_would_not_work_as_asked_stops_start_up(host, options, variables, message):
    with pytest.raises(PluginError, match=message):
        in_own_network(start, host, options, variables=variables)

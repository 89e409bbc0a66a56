import socket
import subprocess
import time

import psutil
import pytest

from tests.support.namespaces import in_own_network


def interfaces():
    return [name for name, state in psutil.net_if_stats().items() if state.isup]


def fail():
    with socket.create_server(("127.0.0.1", 0)):
        raise ValueError("as planned")


def leave_a_child(marker, seconds):
    subprocess.Popen(["sh", "-c", "sleep 600; true", marker], start_new_session=True)
    time.sleep(seconds)


def survivors(marker):
    return [
        one for one in psutil.process_iter(["cmdline"]) if marker in (one.info["cmdline"] or ())
    ]


def test_only_loopback_is_up():
    assert in_own_network(interfaces) == ["lo"]


def test_a_failure_comes_back_with_its_traceback():
    with pytest.raises(ValueError, match=r"(?s)as planned.*in fail"):
        in_own_network(fail)


def test_nothing_outlives_the_call(tmp_path):
    marker = str(tmp_path)
    in_own_network(leave_a_child, marker, 0)
    assert survivors(marker) == []
    with pytest.raises(TimeoutError):
        in_own_network(leave_a_child, marker, 600, timeout=2)
    assert survivors(marker) == []

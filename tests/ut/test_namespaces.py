import socket
import subprocess
import time
from pathlib import Path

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
    while not survivors(marker):
        time.sleep(0.01)
    Path(marker).touch()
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
    """The marker's file shows that there was a child, and that `survivors` can see one."""
    returned, timed_out = tmp_path / "returned", tmp_path / "timed-out"
    in_own_network(leave_a_child, str(returned), 0, timeout=60)
    for timeout in (2, 20):  # a busy machine may need the second
        if not timed_out.exists():
            with pytest.raises(TimeoutError):
                in_own_network(leave_a_child, str(timed_out), 600, timeout=timeout)
    for marker in (returned, timed_out):
        assert marker.exists()
        assert survivors(str(marker)) == []

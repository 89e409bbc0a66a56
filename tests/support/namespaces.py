"""Runs a function where only loopback exists, for programs that listen on every interface."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from tests.support.tools import ROOT, lack, require_tool

# When the first process of a PID namespace ends, the kernel kills every other one in it.
_UNSHARE = ["unshare", "-rn", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The shell stays as that first process, to reap orphans. Shared memory ends with the namespace.
_SET_UP = ["sh", "-c", 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && "$@"; exit $?', "sh"]


def in_own_network(function, *arguments, timeout=540, variables=None):
    """Call a module-level function of tests/ in a new process, which has no route out.

    Its result is returned, or its failure raised. Whatever it started is killed when it ends, or
    after `timeout` seconds. Models must be downloaded beforehand.
    """
    require_namespaces()
    with tempfile.TemporaryDirectory(prefix="netns-") as folder:
        call, outcome = Path(folder, "call"), Path(folder, "outcome")
        call.write_bytes(pickle.dumps((function, arguments)))
        python = [sys.executable, "-m", __name__, call, outcome]
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *_UNSHARE, *_SET_UP, *python],
            cwd=ROOT,
            env={**os.environ, "HF_HUB_OFFLINE": "1", **(variables or {})},
        )
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{function.__name__} took over {timeout} s") from None
        finally:
            _end(process)
        assert outcome.exists(), f"{function.__name__} died with status {process.returncode}"
        result, failure = pickle.loads(outcome.read_bytes())
    if failure is not None:
        raise failure
    return result


@cache
def require_namespaces():
    for tool in ("unshare", "setpriv", "ip"):
        require_tool(tool)
    probe = subprocess.run([*_UNSHARE, *_SET_UP, "true"], capture_output=True, text=True)
    if probe.returncode:
        lack(f"this system grants no namespaces: {probe.stderr.strip()}")


def _end(process):
    """`unshare` returns only once its namespace is empty."""
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for first in psutil.Process(process.pid).children() or [process]:
                first.kill()
        process.wait()


def portable(failure):
    """The failure with its traceback as a note, or a stand-in if it cannot be pickled."""
    report = "".join(traceback.format_exception(failure))
    try:
        copy = pickle.loads(pickle.dumps(failure))
    except Exception:
        return AssertionError(report)
    copy.add_note(f"In the namespace:\n{report}")
    return copy


def _serve_call(call, outcome):
    try:
        function, arguments = pickle.loads(call.read_bytes())
        answer = pickle.dumps((function(*arguments), None))
    except BaseException as failure:
        answer = pickle.dumps((None, portable(failure)))
    outcome.write_bytes(answer)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # a thread or a child that the function left must not hold up the test


if __name__ == "__main__":
    _serve_call(*map(Path, sys.argv[1:]))

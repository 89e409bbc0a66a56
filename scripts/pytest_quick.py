"""The pytest plugin behind `make test-quick`: it selects the quick tests, and keeps them quick.

A test is quick if it is under tests/ut, outside the folders below, and not marked `slow`,
`native` or `packaging`. While the tests run, nothing can be downloaded, and starting a server fails
the test.
"""

import os
import socket
import sys
import tempfile
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, NoReturn

import pytest

_SLOW_FOLDERS = (
    "tests/ut/cli",  # each test starts a Python that imports torch
    "tests/ut/conformance",  # the whole of `selftest`, several times
    "tests/ut/deploy",  # imports the whole of vLLM's server
    "tests/ut/proxy",  # servers
    "tests/ut/transfer",  # servers
)
_SLOW_MARKS = {"native", "packaging", "slow"}
# These download a tokenizer.
_SLOW_TESTS = {
    "test_a_token_beyond_the_embedding_fails_only_its_request",
    "test_only_the_patch_keeps_a_decoder_from_accepting_embeddings",
}
_SERVER_COMMANDS = {("vllm", "serve"), ("backend-plugin", "proxy"), ("ray", "start")}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "UV_CACHE_DIR")


def is_quick(path: PurePath, marks: Collection[str] = ()) -> bool:
    """Whether `make test-quick` runs the test at `path`, which is relative to the repository."""
    return (
        path.is_relative_to("tests/ut")
        and not any(map(path.is_relative_to, _SLOW_FOLDERS))
        and _SLOW_MARKS.isdisjoint(marks)
    )


def pytest_configure(config: pytest.Config) -> None:
    # With an empty cache, a test that needs a download fails on every machine, not only new ones.
    cache = tempfile.TemporaryDirectory(prefix="empty-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ.update(_OFFLINE, **dict.fromkeys(_CACHES, cache.name))
    # Sockets that native code opens are not seen, such as those of a lone rank's gloo groups.
    socket.socket.listen = _refuse_to_listen  # type: ignore[method-assign]
    sys.addaudithook(_refuse_connections_and_servers)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Saves importing the files that hold no quick test."""
    path = collection_path.relative_to(config.rootpath)
    return True if path.name.startswith("test_") and not is_quick(path) else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    keep_only(config, items, quick=True)


def keep_only(config: pytest.Config, items: list[pytest.Item], *, quick: bool) -> None:
    """Reduces `items` to the quick tests, or to all the others."""
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        path = item.path.relative_to(config.rootpath)
        is_listed = item.name.partition("[")[0] in _SLOW_TESTS
        item_is_quick = is_quick(path, marks) and not is_listed
        (kept if item_is_quick == quick else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _refuse_to_listen(*_: object) -> NoReturn:
    _fail("listen on a socket")


def _refuse_connections_and_servers(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect" and arguments[0].family != socket.AF_UNIX:
        _fail(f"connect to {arguments[1]}")
    if event == "subprocess.Popen":
        words = [os.path.basename(os.fsdecode(word)) for word in arguments[1]]
        if started := _SERVER_COMMANDS.intersection(pairwise(words)):
            _fail(f"start `{' '.join(started.pop())}`")


def _fail(action: str) -> NoReturn:
    # This is no Exception, so the code under test cannot catch it by accident.
    pytest.fail(f"A quick test may not {action}. Mark it `slow`, or move it to tests/e2e.")

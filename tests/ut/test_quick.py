"""`make test-quick` selects by its rule, and fails a test that starts a server or downloads."""

import os
import subprocess
import sys
from pathlib import PurePath
from xml.etree import ElementTree

import pytest

from scripts.pytest_quick import is_quick
from tests.support.tools import ROOT

SAMPLES = """
import os, socket, subprocess
from contextlib import suppress

import pytest

def test_listens():
    with suppress(Exception), socket.create_server(("127.0.0.1", 0)):
        pass

def test_connects():
    with socket.socket() as own, socket.socket() as client:
        own.bind(("127.0.0.1", 0))
        client.connect_ex(own.getsockname())

def test_starts_a_server(tmp_path):
    (tmp_path / "vllm").symlink_to("/bin/true")
    subprocess.run([tmp_path / "vllm", "serve"])

def test_has_an_empty_hub_that_is_offline():
    from huggingface_hub import constants
    assert constants.HF_HUB_OFFLINE
    assert os.listdir(constants.HF_HUB_CACHE) == []

def test_runs_another_program():
    subprocess.run(["true", "serve"], check=True)

@pytest.mark.slow
def test_is_marked():
    pass
"""


@pytest.mark.parametrize(
    ("path", "marks", "expected"),
    [
        ("tests/ut/test_x.py", [], True),
        ("tests/ut/new_folder/test_x.py", ["parametrize"], True),
        ("tests/ut/host/test_x.py", ["slow"], False),
        ("tests/ut/ops/test_x.py", ["native"], False),
        ("tests/ut/proxy/test_x.py", [], False),
        ("tests/e2e/test_x.py", ["smoke"], False),
    ],
)
def test_selection(path, marks, expected):
    assert is_quick(PurePath(path), marks) == expected


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [
        ("pytest_quick", {"tests/ut/test_unit.py::test_plain"}),
        (
            "pytest_not_quick",
            {
                "tests/ut/test_unit.py::test_marked",
                "tests/e2e/test_whole.py::test_plain",
                "tests/e2e/test_whole.py::test_marked",
            },
        ),
    ],
)
def test_each_test_is_in_exactly_one_of_the_two_runs(tmp_path, plugin, expected):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = slow\n")
    for path in (tmp_path / "tests/ut/test_unit.py", tmp_path / "tests/e2e/test_whole.py"):
        path.parent.mkdir(parents=True)
        path.write_text(
            "import pytest\ndef test_plain(): pass\n@pytest.mark.slow\ndef test_marked(): pass\n"
        )
    listing = subprocess.check_output(
        [sys.executable, "-m", "pytest", "-p", f"scripts.{plugin}", "--collect-only", "-q"],
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "PYTHONPATH": ROOT},
        text=True,
    )
    assert {line for line in listing.splitlines() if "::" in line} == expected


def test_a_run_allows_no_server_and_no_download(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = slow\n")
    (tmp_path / "tests/ut/proxy").mkdir(parents=True)
    (tmp_path / "tests/ut/proxy/test_left_out.py").write_text("raise ImportError")
    (tmp_path / "tests/ut/test_samples.py").write_text(SAMPLES)
    (tmp_path / "home/hub/a-model").mkdir(parents=True)
    subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "scripts.pytest_quick", "--junit-xml=report.xml"],
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "PYTHONPATH": ROOT, "HF_HOME": tmp_path / "home"},
    )
    failures = {
        case.get("name"): "".join(failure.get("message") for failure in case)
        for case in ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    }
    assert "may not listen on a socket. Mark it `slow`" in failures.pop("test_listens")
    assert "may not connect to ('127.0.0.1'" in failures.pop("test_connects")
    assert "may not start `vllm serve`" in failures.pop("test_starts_a_server")
    assert failures == {
        "test_has_an_empty_hub_that_is_offline": "",
        "test_runs_another_program": "",
    }

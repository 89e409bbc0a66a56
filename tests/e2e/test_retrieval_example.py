"""examples/retrieval.py, run as a user would on files as users save them."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from examples.text_folder import PASSAGE_CHARACTERS, cut, read_passages
from tests.support.hub import SMOLLM, downloaded
from tests.support.server import wait_until
from tests.support.tools import ROOT

NOTE = "The café opens at nine.\nIt closes at five.\n\nDogs are welcome.\n"
UNUSABLE = {
    "empty.txt": (b"", "empty"),
    "only a mark.txt": ("\r\n".encode("utf-8-sig"), "empty"),
    "windows-1252.txt": (NOTE.encode("cp1252"), "save it as UTF-8"),
    "utf-16.txt": (NOTE.encode("utf-16"), "save it as UTF-8"),
    "utf-16 with no mark.txt": ("Plain words.".encode("utf-16-le"), "save it as UTF-8"),
    "picture.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not UTF-8"),
}


@contextmanager
def example(*arguments):
    command = [sys.executable, "-m", "examples.retrieval", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def servers_of(process):
    parent = psutil.Process(process.pid)
    wait_until(lambda: len(parent.children()) == 3 or process.poll() is not None, 60, "the servers")
    assert process.poll() is None, process.stderr.read()
    return parent.children()


def survivors(servers):
    """Each server leads a process group, which its engine is in too."""
    groups, found = {server.pid for server in servers}, []
    for each in psutil.process_iter():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(each.pid) in groups and each.status() != psutil.STATUS_ZOMBIE:
                found.append(each)
    return found


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_line_endings_leave_no_trace(encoding, newline, tmp_path):
    (tmp_path / "note.txt").write_text(NOTE, encoding=encoding, newline=newline)
    (passage,) = read_passages(tmp_path)
    assert passage.text == "The café opens at nine. It closes at five. Dogs are welcome."


@pytest.mark.parametrize("name", UNUSABLE)
def test_a_file_that_cannot_be_used_is_named_and_the_others_are_read(name, tmp_path, capsys):
    content, reason = UNUSABLE[name]
    (tmp_path / name).write_bytes(content)
    (tmp_path / "z.txt").write_text(NOTE, encoding="utf-8")
    assert [each.file for each in read_passages(tmp_path)] == ["z.txt"]
    (message,) = capsys.readouterr().err.splitlines()
    assert reason in message.partition(f"{tmp_path / name}: ")[2]


def test_subfolders_are_read_but_not_hidden_files_pipes_or_broken_links(tmp_path, capsys):
    for name in (".git/config", ".hidden", os.fsdecode(b"inner/caf\xe9.md")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Words.")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    assert [each.file for each in read_passages(tmp_path)] == ["inner/caf\ufffd.md"]
    assert capsys.readouterr().err.splitlines() == [
        f"Skipping {tmp_path / name}: it is not a regular file." for name in ("link", "pipe")
    ]


def test_passages_lose_nothing_and_end_with_a_sentence_where_they_can():
    prose = " ".join(f"This is sentence number {number}." for number in range(100))
    assert " ".join(cut(prose)) == prose
    assert all(each.endswith(".") and len(each) <= PASSAGE_CHARACTERS for each in cut(prose))
    assert cut("字" * (PASSAGE_CHARACTERS + 1)) == ["字" * PASSAGE_CHARACTERS, "字"]


def test_a_folder_with_no_text_starts_no_server(tmp_path):
    (tmp_path / "empty.txt").touch()
    with example(tmp_path, "Why?") as process:
        _, log = process.communicate()
    assert process.returncode == 1
    assert log.splitlines() == [
        f"Skipping {tmp_path / 'empty.txt'}: it is empty.",
        f"{tmp_path} holds no text.",
    ]


def test_ctrl_c_stops_the_servers(tmp_path):
    (tmp_path / "note.txt").write_text("Words.")
    with example(tmp_path, "Why?") as process:
        servers = servers_of(process)
        # The last server is known to the example only once its program has begun.
        wait_until(lambda: all("serve" in each.cmdline() for each in servers), 60, "vllm")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 128 + signal.SIGINT
        assert survivors(servers) == []


@pytest.mark.exhaustive
def test_it_answers_from_the_right_files_and_leaves_no_server(tmp_path):
    # More than one request's worth, and than the reranker is shown.
    for number in range(70):
        (tmp_path / f"bus {number}.txt").write_text(f"Bus {number} leaves from the town square.")
    (tmp_path / "over the token limit.txt").write_text("+-" * PASSAGE_CHARACTERS)
    (tmp_path / "picture.png").write_bytes(UNUSABLE["picture.png"][0])
    facts = {
        "What is the name of the harbour's cat?": (
            "pets.txt",
            "The harbour's cat is named",
            "Momo",
        ),
        "What colour is the lighthouse?": ("coast.txt", "The lighthouse is painted", "purple"),
    }
    for file, opening, fact in facts.values():
        (tmp_path / file).write_text(f"{opening}\n{fact}.\n", encoding="utf-8-sig", newline="\r\n")

    with example(tmp_path, *facts, f"--model={downloaded(SMOLLM)}") as process:
        servers = servers_of(process)
        output, log = process.communicate()
    assert process.returncode == 0, log
    assert f"Skipping {tmp_path / 'picture.png'}" in log
    for reply, (file, _, fact) in zip(output.split("Question: ")[1:], facts.values(), strict=True):
        answer, _, sources = reply.partition("Answer: ")[2].partition("\nSources: ")
        assert fact in answer
        assert sources.startswith(file)
    assert survivors(servers) == []

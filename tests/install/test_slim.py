"""The environment that `make install` has made. `make test-install` runs these."""

import base64
import json
import os
import re
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

from tests.support.hub import SMOLLM, SMOLVLM, downloaded
from tests.support.installs import run
from tests.support.server import idle_warnings, serve, start_method
from tests.support.speech import WHISPER, spoken, words
from tests.support.tools import ROOT
from tests.support.vision import disc, png_bytes

PREFIX = Path(os.environ.get("SLIM_PREFIX", ROOT / ".venvs/slim"))
LIST_PACKAGES = """
import importlib.metadata, json, torch
names = [package.name for package in importlib.metadata.distributions()]
print(json.dumps([names, torch.version.cuda]))
"""


@contextmanager
def serving(model, folder, *flags):
    flags = ("--served-model-name=model", *flags)
    with serve(
        downloaded(model), *flags, log=folder / "log", program=PREFIX / "bin/vllm"
    ) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0), server


def reply(client, content):
    messages = [{"role": "user", "content": content}]
    answer = client.chat.completions.create(
        model="model", messages=messages, max_tokens=16, temperature=0
    )
    return answer.choices[0].message.content.lower()


def test_text_from_a_forked_engine_that_starts_without_warnings(tmp_path):
    with serving(SMOLLM, tmp_path) as (client, server):
        assert "paris" in reply(client, "What is the capital of France?")
        assert start_method(server) == "fork"
        assert idle_warnings(tmp_path / "log") == []


def test_images(tmp_path):
    url = f"data:image/png;base64,{base64.b64encode(png_bytes(disc('red'))).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is the shape?"},
    ]
    with serving(SMOLVLM, tmp_path, '--mm-processor-kwargs={"do_image_splitting": false}') as (
        client,
        _,
    ):
        assert "red" in reply(client, content)


def test_audio(tmp_path):
    speech = ("speech.wav", spoken("Good morning, my name is David."))
    with serving(WHISPER, tmp_path) as (client, _):
        heard = client.audio.transcriptions.create(model="model", file=speech, language="en")
    assert {"morning", "name"} <= set(words(heard.text))


def test_pooling_on_a_first_start_inside_a_clone(tmp_path, monkeypatch):
    (tmp_path / "backend_plugin").mkdir()
    (tmp_path / "backend_plugin/__init__.py").write_text("def activate(): raise SystemExit(1)")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))  # no model is inspected yet
    texts = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose."]
    with serving("sentence-transformers/all-MiniLM-L6-v2", tmp_path) as (client, _):
        cat, *others = (
            x.embedding for x in client.embeddings.create(model="model", input=texts).data
        )
    kitten, rates = (sum(a * b for a, b in zip(cat, other, strict=True)) for other in others)
    assert kitten > 0.5 > 0.2 > rates


def test_it_has_no_cuda_package_and_takes_at_most_2500_megabytes(tmp_path):
    names, cuda = json.loads(run(PREFIX / "bin/python", "-c", LIST_PACKAGES, cwd=tmp_path).stdout)
    assert {"vllm", "vllm-backend-plugin", "torchvision"} <= set(names)
    assert cuda is None
    assert [
        name for name in names if re.search("(?i)nvidia|cuda|cupy|triton|flashinfer", name)
    ] == []
    assert int(run("du", "-s", "-B1", PREFIX, cwd=tmp_path).stdout.split()[0]) <= 2.5e9


@pytest.mark.parametrize("conda", ["", "false"], ids=["no conda", "a conda that fails"])
def test_without_a_cpu_torch_it_says_so_and_excludes_nothing(tmp_path, conda):
    prefix = tmp_path / "environment"
    settings = [f"PREFIX={prefix}", f"CONDA={conda}", "CPU_TORCH=--no-index"]
    result = run("make", f"{prefix}/.torch", *settings, cwd=ROOT, MAKEFLAGS="")
    assert "stock dependencies" in result.stderr
    assert (prefix / ".torch").read_text() == ""
    assert (prefix / "bin/python").exists()


def test_an_interrupted_install_leaves_nothing_in_the_way(tmp_path):
    conda = tmp_path / "micromamba"
    conda.write_text('#!/bin/sh\nmkdir -p "$5/lib" && touch "$0.ran" && kill -TERM $PPID\n')
    conda.chmod(0o755)
    settings = ["PREFIX=~/environment", f"CONDA={conda}"]
    run("make", "install", *settings, cwd=ROOT, check=False, MAKEFLAGS="", HOME=str(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["micromamba", "micromamba.ran"]
    assert not (ROOT / "~").exists()


def test_it_leaves_a_folder_that_is_in_use_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    result = run("make", "install", f"PREFIX={tmp_path}", cwd=ROOT, check=False, MAKEFLAGS="")
    assert result.returncode != 0
    assert "is not empty" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]

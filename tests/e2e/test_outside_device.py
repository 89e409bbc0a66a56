"""The device in docs/adding-a-device.md, installed as a package of its own."""

import json
import re
import subprocess
import sys
import tomllib

import torch

from tests.support.distributions import environment_with, install
from tests.support.tiny_models import tiny_model
from tests.support.tools import ROOT
from tests.support.truth import true_model

PROMPT = list(range(3, 43))

# One process for both, since most of its time goes into importing vLLM.
SCRIPT = """
import contextlib, json, sys
from unittest import mock
from tests.support.engine import greedy, run_once
from backend_plugin.cli.main import main
from toy_device.device import ToyOps

with open("selftest.json", "w") as report, contextlib.redirect_stdout(report):
    status = main(["selftest", "--json"])
real = ToyOps.gated_activation
with mock.patch.object(ToyOps, "gated_activation", autospec=True, side_effect=real) as op:
    device, (output,) = run_once(
        sys.argv[1], [json.loads(sys.argv[2])], greedy(8), skip_tokenizer_init=True
    )
with open("generation.json", "w") as file:
    json.dump([status, device, op.call_count, list(output.outputs[0].token_ids)], file)
"""


def test_it_passes_selftest_and_generates_what_transformers_does(tmp_path):
    page = (ROOT / "docs/adding-a-device.md").read_text()
    files = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL))
    project = tomllib.loads(files.pop("pyproject.toml"))["project"]
    install(tmp_path, project["name"], project["entry-points"], files)
    (tmp_path / "tests").symlink_to(ROOT / "tests")

    model = tiny_model("llama")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, model, json.dumps(PROMPT)],
        env=environment_with(tmp_path, BACKEND_PLUGIN_DEVICE="toy"),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    status, device, calls, tokens = json.loads((tmp_path / "generation.json").read_text())
    text = (tmp_path / "selftest.json").read_text()
    report = json.loads(text[text.rindex('{\n  "versions"') :])

    assert (status, report["passed"], report["device"]["name"]) == (0, True, "toy")
    assert {(row["dtype"], row["verdict"]) for row in report["results"]} == {("float32", "passed")}
    assert device == "toy"
    assert calls >= len(tokens) == 8
    with torch.no_grad():
        logits = true_model(model)(torch.tensor([PROMPT + tokens])).logits[0]
    assert tokens == logits[len(PROMPT) - 1 : -1].argmax(-1).tolist()

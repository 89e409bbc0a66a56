"""A plugin that cannot load stops start-up. vLLM would otherwise go on without it."""

import json
import os
import subprocess
import sys

import pytest

from backend_plugin.system.machine import Machine
from tests.support.server import BIN, free_port
from tests.support.tiny_models import tiny_model

# Makes one import fail, in every process that has this folder on its path.
BREAK_IMPORT = """
import sys
sys.modules[{module!r}] = None
"""


def run(command, tmp_path, broken_module=None, **variables):
    if broken_module:
        (tmp_path / "sitecustomize.py").write_text(BREAK_IMPORT.format(module=broken_module))
        inherited = os.environ.get("PYTHONPATH", "")
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), inherited]))
    env = {**os.environ, **variables}
    return subprocess.run(
        command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300
    )


def doctor(tmp_path, **faults):
    done = run([BIN / "backend-plugin", "doctor", "--json"], tmp_path, **faults)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        pytest.param(
            {"broken_module": "backend_plugin.devices.cpu.ops"},
            "vllm-backend-plugin could not load: ModuleNotFoundError: import of "
            "backend_plugin.devices.cpu.ops",
            marks=pytest.mark.version_sensitive,
        ),
        pytest.param(
            {"BACKEND_PLUGIN_DEVICE": "tpu"}, "names no device", marks=pytest.mark.exhaustive
        ),
        pytest.param(
            {"BACKEND_PLUGIN_ISA": "mmx"},
            "BACKEND_PLUGIN_ISA=mmx cannot be used",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            {"VLLM_TARGET_DEVICE": "cpu"},
            "VLLM_TARGET_DEVICE=cpu bypasses platform plugins",
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["import", "device", "isa", "bypassed"],
)
def test_vllm_serve_stops_and_says_why(tmp_path, faults, message):
    address = ["--host=127.0.0.1", f"--port={free_port()}"]
    done = run([BIN / "vllm", "serve", tiny_model("llama"), *address], tmp_path, **faults)
    assert done.returncode != 0
    assert message in done.stderr.strip().splitlines()[-1]


@pytest.mark.version_sensitive
def test_doctor_reports_a_working_install(tmp_path):
    one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    variables = {"BACKEND_PLUGIN_ISA": "portable", "BACKEND_PLUGIN_THREDS": "2"}
    done = run([*one_cpu, BIN / "backend-plugin", "doctor", "--json"], tmp_path, **variables)
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"]) == (0, [])
    assert report["device"].items() >= {"instruction_set": "portable", "threads": 1}.items()
    assert report["memory"]["total_bytes"] >= report["memory"]["free_bytes"] > 0
    # A build of vLLM's main also warns that it is untested.
    (warning,) = (text for text in report["warnings"] if not text.endswith("but is untested."))
    assert "BACKEND_PLUGIN_THREDS" in warning
    planner = next(p for p in report["patches"] if p["name"] == "kv_planner_draft_groups")
    old = report["versions"]["vllm"].startswith(("0.31", "0.32"))
    assert planner["status"] == ("applied" if old else "not needed")


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"broken_module": "torch"}, "torch"),
        ({"VLLM_PLUGINS": "other"}, "VLLM_PLUGINS hides the plugin"),
        ({"BACKEND_PLUGIN_KEEP_FREED_MEMORY": "no"}, "KEEP_FREED_MEMORY must be 0 or 1, not 'no'"),
        ({"BACKEND_PLUGIN_VLLM_VERSION": "0.30.0"}, "supports vLLM 0.31.0 to 0.35.0"),
    ],
    ids=["torch", "hidden", "switch", "too-old"],
)
def test_doctor_fails_when_serving_would(tmp_path, faults, message):
    status, report = doctor(tmp_path, **faults)
    assert status == 1
    assert message in report["problems"][0]


IMPORT_AND_DESCRIBE = """
import gc, json, os, signal, sys

import torch

fork_hooks, register = [], os.register_at_fork


def note_and_register(**hooks):
    fork_hooks.append(sys._getframe(1).f_globals["__name__"])
    register(**hooks)


os.register_at_fork = note_and_register
before = dict(os.environ)
from vllm import LLM, platforms

print(json.dumps({
    "platform": type(platforms.current_platform).__name__,
    "gc": [gc.get_threshold(), gc.isenabled(), gc.get_freeze_count(), len(gc.callbacks)],
    "variables": sorted(name for name, _ in os.environ.items() ^ before.items()),
    "fork hooks": [module for module in fork_hooks if module.startswith("backend_plugin")],
    "cpus": sorted(os.sched_getaffinity(0)),
    "threads": torch.get_num_threads(),
    "signals": [signal.getsignal(number) == signal.SIG_DFL for number in signal.Signals],
}))
"""


@pytest.mark.version_sensitive
@pytest.mark.exhaustive
def test_importing_vllm_changes_no_more_than_it_would_without_the_plugin(tmp_path):
    def describe(**variables):
        command = [sys.executable, "-c", IMPORT_AND_DESCRIBE]
        # Under OMP_PROC_BIND, activating the plugin would change the affinity mask.
        done = run(command, tmp_path, OMP_PROC_BIND="true", **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    ours, plain = describe(), describe(VLLM_PLUGINS="")
    assert ours.pop("platform") == "CpuPlatform" != plain.pop("platform")
    assert ours == plain


def test_an_unguarded_script_that_has_used_torchs_threads(tmp_path):
    """vLLM forks its engine, and an inherited OpenMP pool would hang it. Its threads would also
    inherit the one CPU that OMP_PROC_BIND has pinned the script to."""
    script = f"""
import torch
torch.set_num_threads(2)
torch.ones(2**22).exp()
from backend_plugin.devices.cpu.platform import CpuPlatform  # before vLLM has chosen it
from vllm import LLM
llm = LLM({tiny_model("llama")!r}, skip_tokenizer_init=True, max_num_seqs=2)
print("tokens:", len(llm.generate({{"prompt_token_ids": [5] * 600}})[0].outputs[0].token_ids) > 0)
import os, psutil
core = max(psutil.Process().children(), key=lambda child: child.memory_info().rss)
print("CPUs:", sorted(set().union(*(os.sched_getaffinity(one.id) for one in core.threads()))))
print("first thread:", sorted(core.cpu_affinity()))
"""
    done = run([sys.executable, "-c", script], tmp_path, OMP_PROC_BIND="true")
    assert "tokens: True" in done.stdout, done.stderr
    cpus = sorted(os.sched_getaffinity(0))
    assert f"CPUs: {cpus}\nfirst thread: {cpus}" in done.stdout
    assert f"threads: {Machine().default_threads()})" in done.stdout

"""The real plugin against the installed vLLM, as it is and with changes seeded into it."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from backend_plugin.compat.drift import find_drift
from backend_plugin.compat.drift.analysis import checked_modules, trace_uses
from backend_plugin.compat.drift.candidate import Candidate
from backend_plugin.compat.drift.exemptions import IGNORED_SCHEDULER_FIELDS
from backend_plugin.compat.drift.fields import scheduler_messages
from backend_plugin.compat.drift.sources import open_candidate, plugin_sources
from backend_plugin.compat.patching import declared_patches

FIRST_FIELD = r"(class {}\b(?s:.)*?\n)(    \w+: )"
ADD_FIELD = r"\1    novelty: int = 0\n\2"

# By symbol: the kind, whether it breaks, text that our line must hold, and the edit to vLLM.
SEEDS = {
    "set_random_seed": (
        "moved", True, "set_random_seed",
        ("utils/torch_utils.py", r"def set_random_seed\(", "def _seed("),
    ),
    "EMPTY_MODEL_RUNNER_OUTPUT": (
        "vanished", True, "EMPTY_MODEL_RUNNER_OUTPUT",
        ("v1/outputs.py", r"\nEMPTY_MODEL_RUNNER_OUTPUT", "\nNOTHING"),
    ),
    "CacheConfig.kv_cache_memory_bytes": (
        "vanished", True, "kv_cache_memory_bytes",
        ("config/cache.py", "kv_cache_memory_bytes", "cache_bytes"),
    ),
    "set_forward_context": (
        "call", True, "set_forward_context(",
        ("forward_context.py", r"def set_forward_context\(", r"\g<0>a, b, c, "),
    ),
    "WorkerBase.sample_tokens": (
        "override", True, "def sample_tokens",
        ("v1/worker/worker_base.py", r"def sample_tokens\(\s*self,", r"\g<0> stream,"),
    ),
    "AttentionBackend.novelty": (
        "abstract-method", True, "AttentionBackend)",
        (
            "v1/attention/backend.py",
            r"class AttentionBackend\(.*\n",
            r"\g<0>    @abstractmethod\n    def novelty(self): ...\n",
        ),
    ),
    "SchedulerOutput.novelty": (
        "scheduler-field", True, "",
        ("v1/core/sched/output.py", FIRST_FIELD.format("SchedulerOutput"), ADD_FIELD),
    ),
    "NewRequestData.novelty": (
        "scheduler-field", True, "",
        ("v1/core/sched/output.py", FIRST_FIELD.format("NewRequestData"), ADD_FIELD),
    ),
    "CachedRequestData.novelty": (
        "scheduler-field", True, "",
        ("v1/core/sched/output.py", FIRST_FIELD.format("CachedRequestData"), ADD_FIELD),
    ),
    "SamplingParams.novelty": (
        "sampling-field", False, "HANDLED_FIELDS",
        ("sampling_params.py", FIRST_FIELD.format("SamplingParams"), ADD_FIELD),
    ),
}  # fmt: skip


def overlay(original, copy, texts):
    """Make `copy` a tree of links to `original`, with `texts` by relative path in place."""
    copy.mkdir()
    for entry in original.iterdir():
        prefix = f"{entry.name}/"
        inner = {p.removeprefix(prefix): text for p, text in texts.items() if p.startswith(prefix)}
        if inner:
            overlay(entry, copy / entry.name, inner)
        elif entry.name not in texts:
            (copy / entry.name).symlink_to(entry)
    for name, text in texts.items():
        if "/" not in name:
            (copy / name).write_text(text)


@pytest.fixture(scope="module")
def seeded_findings(installed_vllm, tmp_path_factory):
    texts = {"utils/seeding.py": "def set_random_seed(seed): ..."}
    for *_, (path, pattern, replacement) in SEEDS.values():
        text = texts.get(path) or (installed_vllm / path).read_text()
        texts[path], count = re.subn(pattern, replacement, text)
        assert count, f"{pattern} is not in {path}"
    checkout = tmp_path_factory.mktemp("checkout")
    overlay(installed_vllm, checkout / "vllm", texts)
    return find_drift(checkout).findings


def test_the_installed_release_is_clean_and_is_never_imported(installed_vllm):
    script = (
        "import sys; from backend_plugin.cli.main import main; status = main(sys.argv[1:]); "
        "print('imported:', *{'torch', 'vllm'} & set(sys.modules)); sys.exit(status)"
    )
    command = [sys.executable, "-c", script, "drift", installed_vllm]
    result = subprocess.run(command, capture_output=True, text=True)
    *_, verdict, imported = result.stdout.splitlines() or ("", "")
    assert verdict.startswith("No drift found"), result.stdout + result.stderr
    assert imported == "imported:"
    assert result.stdout.startswith(f"vLLM {metadata.version('vllm').partition('+')[0]}")
    assert result.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("symbol", SEEDS)
def test_a_seeded_change_is_found_at_our_line(seeded_findings, symbol):
    kind, breaks, on_our_line, _ = SEEDS[symbol]
    found = [finding for finding in seeded_findings if finding.symbol.endswith(f":{symbol}")]
    assert {(finding.kind, finding.breaks) for finding in found} == {(kind, breaks)}
    files = {file.path: file for file in plugin_sources().files.values()}
    for finding in found:
        assert on_our_line in files[finding.file].content().decode().splitlines()[finding.line - 1]


@pytest.mark.slow
def test_only_the_seeded_changes_are_found(seeded_findings):
    assert {finding.symbol.partition(":")[2] for finding in seeded_findings} == set(SEEDS)


@pytest.mark.slow
def test_a_move_says_where_to(seeded_findings):
    details = {finding.detail for finding in seeded_findings if finding.kind == "moved"}
    assert details == {"moved to vllm.utils.seeding:set_random_seed"}


@pytest.mark.slow
def test_no_field_that_we_read_is_also_listed_as_ignored(installed_vllm):
    plugin = plugin_sources()
    with open_candidate(installed_vllm) as (sources, version):
        candidate = Candidate(sources, version)
        active = {patch.name: patch.gate.is_open(candidate) for patch in declared_patches()}
        uses = trace_uses(plugin, checked_modules(plugin), candidate, active)
    read = {cls.node.name: set(uses.reads[cls]) for cls in scheduler_messages(uses)}
    stale = {name: read[name] & set(ignored) for name, ignored in IGNORED_SCHEDULER_FIELDS.items()}
    assert not any(stale.values()), f"Remove these from IGNORED_SCHEDULER_FIELDS: {stale}"


@pytest.mark.packaging
def test_the_release_before_the_oldest_supported_one_breaks(tmp_path):
    from uv import find_uv_bin

    install = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps"]
    subprocess.run([*install, "--target", tmp_path, "vllm==0.30.0"], check=True)
    report = find_drift(tmp_path)
    assert report.version == "0.30.0"
    assert "vllm.config.vllm:VllmConfig.aux_output_config" in {
        finding.symbol for finding in report.findings if finding.breaks
    }
    assert "aux_output_config" not in Path(tmp_path, "vllm/config/vllm.py").read_text()

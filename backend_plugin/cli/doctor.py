"""Show what serving would use, and what would stop it.

Everything heavy is imported inside a check, so that a broken package becomes a line of the report.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from backend_plugin.cli import installation
from backend_plugin.cli.doctor_report import DoctorReport, report_lines
from backend_plugin.cli.isolation import run_isolated
from backend_plugin.compat.patching import REGISTRY, Status
from backend_plugin.core.errors import PluginError
from backend_plugin.core.imports import import_class
from backend_plugin.core.memory import format_bytes
from backend_plugin.core.patch import Patch

if TYPE_CHECKING:
    from backend_plugin.host.platform import PluginPlatform

# The server and the engine take this much before any model is loaded.
_LEAST_FREE_BYTES = 2**30
_GATE_STATES = {Status.APPLIED: "open", Status.NOT_NEEDED: "closed", Status.FAILED: "failed"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--json] [MODEL] [FLAGS OF vllm serve]"
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.epilog = (
        "Everything else is read as `vllm serve` would read it, --config included. "
        "Of the model, only the config is read."
    )


def run(arguments: argparse.Namespace) -> int:
    report = DoctorReport(installation.installed_versions())
    report, stopped_in = run_isolated(partial(_examine, arguments), report)
    if stopped_in == installation.IMPORTING_TORCH:
        report.problems += installation.blame_torch_backends()
    # A fault in a vendor's software is only a warning if the device has loaded in spite of it.
    findings = report.problems if stopped_in and not report.memory else report.warnings
    findings += [found for found in installation.diagnose_vendors() if found not in findings]
    if report.unknown_arguments:
        raise PluginError(report.problems[0])
    facts = {name: value for name, value in asdict(report).items() if name != "unknown_arguments"}
    print(json.dumps(facts, indent=2) if arguments.json else "\n".join(report_lines(report)))
    return 1 if report.problems else 0


def _examine(arguments: argparse.Namespace, report: DoctorReport) -> Iterator[str]:
    try:
        platform_class = yield from installation.load_platform(report)
    finally:
        _list_patches_and_gates(report)
    if platform_class is None:
        report.warnings.append(installation.STEPS_ASIDE)
        if arguments.serve_words:
            report.warnings.append("Without that variable, the command is not checked.")
        return
    yield "checking the device"
    _check_device(report, platform_class)
    if words := _serve_words(arguments.serve_words):
        from backend_plugin.cli.command_check import check_command

        yield from check_command(words, report)


def _serve_words(words: list[str]) -> list[str]:
    """A command may be pasted whole."""
    return words[2:] if words[:2] == ["vllm", "serve"] else words


def _check_device(report: DoctorReport, platform_class: "type[PluginPlatform]") -> None:
    from backend_plugin.host.startup.environment import entry_point_problems, warn_of_idle_variables
    from backend_plugin.host.startup.problems import report_unsupported

    device = platform_class.plugin_device()
    memory = device.memory()
    report.memory = {"total_bytes": memory.total, "free_bytes": memory.free}
    for path in (platform_class.worker_class, platform_class.attention_backend_class):
        import_class(path)
    if memory.free < _LEAST_FREE_BYTES:
        raise PluginError(
            f"Only {format_bytes(memory.free)} of memory is free. Free some, or raise the "
            "container's limit."
        )
    warn_of_idle_variables(device)
    report_unsupported(entry_point_problems())


def _list_patches_and_gates(report: DoctorReport) -> None:
    for name, outcome in REGISTRY.outcomes.items():
        declared = outcome.declaration
        facts = {
            "name": name,
            "status": outcome.status.value,
            "gate": declared.gate.description,
            "reason": declared.reason,
            "upstream": declared.upstream,
            "error": outcome.error,
        }
        if isinstance(declared, Patch) and declared.targets:
            report.patches.append(
                {**facts, "targets": list(declared.targets), "remove_when": declared.remove_when}
            )
        else:
            report.gates.append({**facts, "status": _GATE_STATES[outcome.status]})
            # Programs that read the JSON report rely on finding gates under `patches` as well.
            report.patches.append({**facts, "targets": [], "remove_when": None})

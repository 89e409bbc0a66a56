"""Show what serving would use, and what would stop it.

Everything heavy is imported inside a check, so that a broken package becomes a line of the report.
"""

import argparse
import json
import logging
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib import metadata

from backend_plugin import activate
from backend_plugin.core.errors import PluginError
from backend_plugin.core.imports import import_class
from backend_plugin.core.log import logger
from backend_plugin.core.memory import format_bytes

_PACKAGES = ("vllm-backend-plugin", "vllm", "torch", "transformers")
_ENTRY_POINT_GROUPS = ("vllm.platform_plugins", "vllm.general_plugins")
# The server and the engine take this much before any model is loaded.
_LEAST_FREE_BYTES = 2**30


@dataclass
class Report:
    versions: dict[str, str | None] = field(default_factory=dict)
    device: dict[str, str | int] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    model: dict[str, str | int] = field(default_factory=dict)
    patches: list[dict[str, str | None]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a name or folder; only its config is read")
    parser.add_argument("--dtype", default="auto", help="as for `vllm serve`")
    parser.add_argument("--max-model-len", type=int, help="as for `vllm serve`")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    with _stdout_to_stderr():
        report = examine(arguments)
    print(json.dumps(asdict(report), indent=2) if arguments.json else "\n".join(_lines(report)))
    return 1 if report.problems else 0


def examine(arguments: argparse.Namespace) -> Report:
    report = Report()
    report.versions = {"python": platform.python_version()}
    report.versions.update({name: _installed_version(name) for name in _PACKAGES})

    def keep_warning(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            report.warnings.append(record.getMessage())
        return False

    logger.setLevel(logging.WARNING)
    logger.addFilter(keep_warning)
    try:
        _check_entry_points()
        _check_device(report)
        if arguments.model and report.device:
            _check_model(report, arguments)
    except PluginError as error:
        report.problems.append(str(error))
    except Exception as error:
        report.problems.append(f"{type(error).__name__}: {error}. Reinstall what it names.")
    finally:
        logger.removeFilter(keep_warning)
    _list_patches(report)
    return report


def _check_entry_points() -> None:
    for group in _ENTRY_POINT_GROUPS:
        if "backend_plugin" not in metadata.entry_points(group=group).names:
            raise PluginError(f"vLLM cannot find the plugin in {group}. Install it with pip.")
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "backend_plugin" not in allowed.split(","):
        raise PluginError("VLLM_PLUGINS hides the plugin. Unset it, or add backend_plugin to it.")


def _check_device(report: Report) -> None:
    from backend_plugin.devices.catalog import choose_device
    from backend_plugin.host.support import require_usable_vllm

    require_usable_vllm()
    entry = choose_device()
    if entry is None:
        report.warnings.append(
            "vLLM has an accelerator of its own here, so the plugin steps aside. "
            "Set BACKEND_PLUGIN_DEVICE to use it anyway."
        )
        return
    report.device = {"name": entry.name}
    activate()
    platform_class = import_class(entry.platform)
    device = platform_class.plugin_device()
    report.device.update(device.describe())
    memory = device.memory()
    report.memory = {"total_bytes": memory.total, "free_bytes": memory.free}
    for path in (platform_class.worker_class, platform_class.attention_backend_class):
        import_class(path)
    if memory.free < _LEAST_FREE_BYTES:
        raise PluginError(
            f"Only {format_bytes(memory.free)} of memory is free. Free some, or raise the "
            "container's limit."
        )


def _check_model(report: Report, arguments: argparse.Namespace) -> None:
    from backend_plugin.host.model_survey import survey_model

    report.model = {"name": arguments.model}
    survey = survey_model(arguments.model, arguments.dtype, arguments.max_model_len)
    report.model.update(asdict(survey))
    survey.require_room(report.memory["free_bytes"])


def _list_patches(report: Report) -> None:
    # A registry that was never imported has nothing to tell.
    if patching := sys.modules.get("backend_plugin.host.patching"):
        for name, outcome in patching.REGISTRY.outcomes.items():
            patch = outcome.patch
            report.patches.append(
                {
                    "name": name,
                    "status": outcome.status.value,
                    "gate": patch.gate.description,
                    "reason": patch.reason,
                    "upstream": patch.upstream,
                    "error": outcome.error,
                }
            )


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """vLLM logs to standard output, which belongs to the report."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _lines(report: Report) -> Iterator[str]:
    versions = {name: version or "not installed" for name, version in report.versions.items()}
    sections: dict[str, Mapping[str, str | int]] = {
        "Versions": versions,
        "Device": report.device,
        "Memory": report.memory,
        "Model": report.model,
    }
    for title, facts in sections.items():
        if facts:
            yield title
        for name, value in facts.items():
            shown = format_bytes(int(value)) if name.endswith("_bytes") else value
            yield f"  {name.removesuffix('_bytes').replace('_', ' '):27}{shown}"
    if report.patches:
        yield "Patches"
    for patch in report.patches:
        yield f"  {patch['name']:27}{patch['status']}"
        yield f"    gate: {patch['gate']}"
        yield f"    reason: {patch['reason']}"
    yield from (f"Warning: {warning}" for warning in report.warnings)
    yield from (f"Problem: {problem}" for problem in report.problems)
    yield "Serving would fail." if report.problems else "No problems found."

"""List what another vLLM would break, without installing it."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backend_plugin.compat.drift import Report

_NOTHING_FOUND = (
    "No drift found in the names and signatures that can be traced in the source. "
    "Behaviour and untyped values are not checked."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "candidate",
        type=Path,
        metavar="WHEEL_OR_SOURCE_DIR",
        help="a vLLM wheel, the vllm package's directory, or the directory that holds it",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--vllm-version", metavar="VERSION", help="the version that gates see, in place of its own"
    )


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that `--help` does not wait for it.
    from backend_plugin.compat.drift import find_drift

    report = find_drift(arguments.candidate, arguments.vllm_version)
    if arguments.json:
        # Programs that read the JSON report rely on finding gates under `patches` as well.
        patches = report.patches | report.gates
        print(json.dumps({**asdict(report), "patches": patches, "breaks": report.breaks}, indent=2))
    else:
        print("\n".join(_lines(report)))
    return 1 if report.breaks else 0


def _lines(report: "Report") -> Iterator[str]:
    assumed = " (assumed: it states none; see --vllm-version)" if report.version_is_assumed else ""
    yield f"vLLM {report.version}{assumed}"
    breaks = [str(finding) for finding in report.findings if finding.breaks]
    notices = [str(finding) for finding in report.findings if not finding.breaks]
    patches = [
        f"{name}: {'would apply' if applies else 'not needed'}"
        for name, applies in report.patches.items()
    ]
    gates = [f"{name}: {'open' if is_open else 'closed'}" for name, is_open in report.gates.items()]
    sections = {"Patches": patches, "Gates": gates, "Breaks": breaks, "Notices": notices}
    for title, lines in sections.items():
        if lines:
            yield title
            yield from (f"  {line}" for line in lines)
    yield f"Breaks: {len(breaks)}. Notices: {len(notices)}." if report.findings else _NOTHING_FOUND

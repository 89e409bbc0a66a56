"""The parts of a report that `doctor` and `selftest` print alike."""

from collections.abc import Iterator, Mapping

from backend_plugin.cli.isolation import Report
from backend_plugin.core.memory import format_bytes


def section(title: str, facts: Mapping[str, str | int | None]) -> Iterator[str]:
    if facts:
        yield title
    for name, value in facts.items():
        if value is None:
            value = "not installed"
        elif name.endswith("_bytes"):
            value = format_bytes(int(value))
        yield f"  {name.removesuffix('_bytes').replace('_', ' '):26} {value}"


def heading(report: Report) -> Iterator[str]:
    yield from section("Versions", report.versions)
    yield from section("Device", report.device)


def findings(report: Report) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in report.warnings)
    yield from (f"Problem: {problem}" for problem in report.problems)

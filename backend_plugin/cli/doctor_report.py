"""What `doctor` finds, and how it is printed."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from backend_plugin.cli import printing
from backend_plugin.cli.isolation import Report

# A patch or a named gate, as the JSON report shows it.
Declaration = dict[str, str | list[str] | None]


@dataclass
class DoctorReport(Report):
    memory: dict[str, int] = field(default_factory=dict)
    model: dict[str, str | int] = field(default_factory=dict)
    speed: dict[str, float] = field(default_factory=dict)
    flags_to_drop: list[str] = field(default_factory=list)
    would_fit_with: list[str] = field(default_factory=list)
    unknown_arguments: bool = False  # with no model, where they are a misuse of `doctor` itself
    patches: list[Declaration] = field(default_factory=list)
    gates: list[Declaration] = field(default_factory=list)


def report_lines(report: DoctorReport) -> Iterator[str]:
    """What a user looks for comes last, where a terminal still shows it."""
    yield from _declaration_lines("Patches", [one for one in report.patches if one["targets"]])
    yield from _declaration_lines("Gates", report.gates)
    yield from printing.heading(report)
    yield from printing.section("Memory", report.memory)
    yield from printing.section("Model", report.model)
    if speed := report.speed:
        facts = {
            "reading weights": f"{speed['read_bytes_per_second'] / 1e9:.1f} GB/s, measured now",
            "decode, one short stream": f"about {speed['decode_tokens_per_second']:g} tokens/s",
        }
        yield from printing.section("Speed", facts)
    yield from printing.findings(report)
    if report.flags_to_drop:
        yield f"Drop these flags, which are of no use here: {' '.join(report.flags_to_drop)}"
    yield from (f"It would fit with: {flags}" for flags in report.would_fit_with)
    yield "Serving would fail." if report.problems else "No problems found."


def _declaration_lines(title: str, declarations: list[Declaration]) -> Iterator[str]:
    if declarations:
        yield title
    for declared in declarations:
        yield f"  {declared['name']:26} {declared['status']}"
        yield from (f"    rebinds: {target}" for target in declared.get("targets") or ())
        for key in ("gate", "reason", "remove_when"):
            if text := declared.get(key):
                yield f"    {key.replace('_', ' ')}: {text}"

"""Comparisons, and the table, JSON and chart that show them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

import cpuinfo

from backend_plugin.devices.cpu.extension import load_extension


@dataclass(frozen=True)
class Comparison:
    work: str
    unit: str
    ours: Sequence[float]  # in each round
    baseline: str
    theirs: Sequence[float]
    target: float | None = None  # for the ratio
    less_is_better: bool = False
    charted: bool = False

    @property
    def ratios(self) -> list[float]:
        return [own / other for own, other in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return median(self.ratios)

    def row(self) -> str:
        spread = f" ({min(self.ratios):.2f}–{max(self.ratios):.2f})" if len(self.ours) > 1 else ""
        target = ""
        if self.target is not None:
            met = self.ratio <= self.target if self.less_is_better else self.ratio >= self.target
            sign = "≤" if self.less_is_better else "≥"
            target = f"{sign} {self.target:g}, {'met' if met else '**missed**'}"
        digits = 2 if spread else 3
        return (
            f"| {self.work} | {median(self.ours):.4g} {self.unit} | {self.baseline} "
            f"| {median(self.theirs):.4g} | {self.ratio:.{digits}f}{spread} | {target} |"
        )


def describe_machine(threads: int) -> dict[str, Any]:
    cpu = cpuinfo.get_cpu_info()
    return {
        "CPU": f"{cpu.get('brand_raw')}, family {cpu.get('family')}, model {cpu.get('model')}",
        "instruction set": load_extension().selected_isa(),
        "threads": threads,
    }


def write_report(folder: Path, machine: dict[str, Any], comparisons: Sequence[Comparison]) -> str:
    """Returns the table."""
    folder.mkdir(parents=True, exist_ok=True)
    facts = "; ".join(f"{name}: {value}" for name, value in machine.items())
    header = (
        "| Work | Ours | Compared with | That | Ratio (range) | Target |\n|---|---|---|---|---|---|"
    )
    table = "\n".join([f"{facts}.\n", header, *(each.row() for each in comparisons)])
    (folder / "engines.md").write_text(table + "\n")
    rows = [{**asdict(each), "ratio": each.ratio} for each in comparisons]
    (folder / "engines.json").write_text(json.dumps({**machine, "comparisons": rows}, indent=1))
    if charted := [each for each in comparisons if each.charted]:
        _draw(folder / "engines.svg", charted)
    return table


def _draw(path: Path, comparisons: Sequence[Comparison]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.9 + 0.36 * len(comparisons)), layout="constrained")
    axes, places = figure.subplots(), range(len(comparisons))
    ratios = [each.ratio for each in comparisons]
    below = [each.ratio - min(each.ratios) for each in comparisons]
    above = [max(each.ratios) - each.ratio for each in comparisons]
    axes.barh(places, ratios, xerr=[below, above], color="#3572a5", ecolor="#999999", height=0.6)
    for place, ratio in zip(places, ratios, strict=True):
        axes.text(0.03, place, f"{ratio:.2f}×", color="white", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places, [f"{each.work}, against {each.baseline}" for each in comparisons])
    axes.invert_yaxis()
    axes.set_xlabel("Our speed over theirs: median and range of the rounds")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "engines"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})

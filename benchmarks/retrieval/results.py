"""What each contender did in a row, and how ours compares."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from statistics import median

from benchmarks.engines.report import Comparison
from benchmarks.retrieval.lab import OURS, TITLES

HEADER = "| Work | Contender | Setting | Median (range) | Its answers |\n|---|---|---|---|---|"


@dataclass(frozen=True)
class Result:
    work: str
    contender: str
    setting: str
    unit: str  # of a speed, so more is better
    speeds: list[float]  # in each round
    answers: str  # shows that the contenders did the same work

    def row(self) -> str:
        spread = f"{min(self.speeds):.4g}–{max(self.speeds):.4g}"
        return (
            f"| {self.work} | {TITLES[self.contender]} | {self.setting} "
            f"| {median(self.speeds):.4g} {self.unit} ({spread}) | {self.answers} |"
        )


Findings = Generator[Result | Comparison, None, None]


def compared(results: Mapping[str, Result], target: float) -> Findings:
    """The results, and ours against each peer's. The target is for the fastest of those."""
    yield from results.values()
    if own := results.get(OURS):
        peers = [each for each in results.values() if each is not own]
        for place, peer in enumerate(sorted(peers, key=lambda each: -median(each.speeds))):
            title, bound = TITLES[peer.contender], None if place else target
            yield Comparison(own.work, own.unit, own.speeds, title, peer.speeds, bound)

"""Times embedding and transcription in turns, and writes the tables and JSON."""

import argparse
import json
import signal
import sys
from contextlib import closing
from pathlib import Path

from backend_plugin.system.machine import Machine
from benchmarks.engines.report import Comparison, describe_machine, write_report
from benchmarks.retrieval import embedding
from benchmarks.retrieval.growth import growth
from benchmarks.retrieval.lab import TITLES, Lab
from benchmarks.retrieval.results import HEADER, Findings
from benchmarks.retrieval.transcription import whisper

_OTHER_ROWS = {"int8": embedding.int8, "whisper": whisper, "growth": growth}
_ROWS = [*embedding.UNQUANTIZED, *_OTHER_ROWS]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_ROWS, default=_ROWS, help="these rows")
    parser.add_argument("--contenders", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=Machine().default_threads())
    parser.add_argument("--settings", type=json.loads, default={}, help="for our LLM, as JSON")
    parser.add_argument("--peers", type=Path, default=Path(".venvs"), help="has peer-NAME/")
    parser.add_argument("--models", type=Path, default=Path("build/benchmark-models"))
    parser.add_argument("--output", type=Path, default=Path("build/benchmark-retrieval"))
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if not isinstance(arguments.settings, dict):
        parser.error("--settings must be a JSON object")
    return arguments


def _findings(lab: Lab, names: list[str]) -> Findings:
    # These rows share their contenders, which take long to start.
    if rows := [row for name, row in embedding.UNQUANTIZED.items() if name in names]:
        yield from embedding.unquantized(lab, rows)
    for name, measure in _OTHER_ROWS.items():
        if name in names:
            yield from measure(lab)


def main() -> None:
    arguments = _parse()
    # A contender that is stopped cannot see us go, so we must live to close it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    lab = Lab(
        arguments.peers.absolute(),
        arguments.models.absolute(),
        arguments.contenders,
        arguments.threads,
        arguments.rounds,
        arguments.settings,
    )
    machine = describe_machine(lab.threads)
    comparisons, results, ratios = list[Comparison](), HEADER + "\n", ""
    with closing(_findings(lab, arguments.only)) as findings:
        for finding in findings:
            print(finding.row(), file=sys.stderr, flush=True)
            if isinstance(finding, Comparison):
                comparisons.append(finding)
            else:
                results += finding.row() + "\n"
            # After each one, so that a later failure loses nothing.
            ratios = write_report(arguments.output, machine, comparisons)
            (arguments.output / "contenders.md").write_text(results)
    if not ratios:
        sys.exit("None of these contenders takes part in these rows.")
    print(results, ratios, sep="\n")


if __name__ == "__main__":
    main()

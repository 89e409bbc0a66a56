"""`backend-plugin selftest`: compares each op of the active device with the reference device."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from backend_plugin.cli import installation, printing
from backend_plugin.cli.isolation import Report, run_isolated
from backend_plugin.core.errors import PluginError

_PASSED, _FAILED, _NOT_RUN = "passed", "failed", "not run"
# A vendor's error can fill pages. --json has all of it.
_DETAIL_LENGTH = 300


@dataclass
class SelftestReport(Report):
    results: list[dict[str, Any]] = field(default_factory=list)  # one for each case and dtype


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--ops-only", action="store_true", help="leave out the whole model")


def run(arguments: argparse.Namespace) -> int:
    check = partial(_test, with_model=not arguments.ops_only)
    report, stopped_in = run_isolated(check, SelftestReport(installation.installed_versions()))
    if stopped_in and not report.results:
        report.problems.append("No case could run. `backend-plugin doctor` may say more.")
    passed = not stopped_in and all(result["verdict"] == _PASSED for result in report.results)
    if arguments.json:
        print(json.dumps({**asdict(report), "passed": passed}, indent=2))
    else:
        print("\n".join(_lines(report)))
    return 0 if passed else 1


def _test(report: SelftestReport, with_model: bool) -> Iterator[str]:
    """Runs in a child process, and yields what it is about to do so that a crash can be named."""
    platform_class = yield from installation.load_platform(report)
    if platform_class is None:
        raise PluginError(installation.STEPS_ASIDE)
    from backend_plugin.conformance.suite import all_cases, run_case
    from backend_plugin.conformance.whole_model import whole_model_case

    yield "starting the device"
    device = platform_class.plugin_device()
    device.start(None)
    capabilities = device.capabilities
    runs = [(case, dtype) for case in all_cases(capabilities) for dtype in capabilities.dtypes]
    if with_model:
        runs.append((whole_model_case(capabilities), capabilities.dtypes[0]))
    for case, dtype in runs:
        names = {"op": case.op, "case": case.name, "dtype": str(dtype).removeprefix("torch.")}
        report.results.append(
            {**names, "verdict": _NOT_RUN, "error": None, "limit": None, "detail": None}
        )
    for (case, dtype), result in zip(runs, report.results, strict=True):
        # The case counts as failed until it returns, in case its kernel kills the process.
        result.update(verdict=_FAILED, detail="did not return")
        yield f"testing {case.op} ({case.name}) in {result['dtype']}"
        outcome = run_case(case, device, dtype)
        result.update(asdict(outcome), verdict=_PASSED if outcome.passed else _FAILED)


def _lines(report: SelftestReport) -> Iterator[str]:
    yield from printing.heading(report)
    if report.results:
        yield from ("", *_table(report.results), "")
    for result in report.results:
        if result["verdict"] == _FAILED:
            detail = " ".join(result["detail"].split())
            detail = detail[:_DETAIL_LENGTH] + "..." * (len(detail) > _DETAIL_LENGTH)
            yield f"Failed: {result['op']} ({result['case']}) in {result['dtype']}: {detail}"
    yield from printing.findings(report)
    counts = Counter(result["verdict"] for result in report.results)
    unrun = f", {counts[_NOT_RUN]} not run" if counts[_NOT_RUN] else ""
    yield f"{counts[_PASSED]} passed, {counts[_FAILED]} failed{unrun}."


def _table(results: list[dict[str, Any]]) -> Iterator[str]:
    """Markdown, with a row for each case and its error in each dtype."""
    rows = [["Op", "Case", *dict.fromkeys(result["dtype"] for result in results), "Verdict"]]
    for names, group in groupby(results, lambda result: (result["op"], result["case"])):
        runs = list(group)
        verdicts = {run["verdict"] for run in runs}
        verdict = "FAILED" if _FAILED in verdicts else _NOT_RUN if _NOT_RUN in verdicts else "ok"
        cells = {run["dtype"]: _cell(run) for run in runs}
        rows.append([*names, *(cells.get(dtype, "") for dtype in rows[0][2:-1]), verdict])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        yield f"| {' | '.join(map(str.ljust, row, widths))} |"


def _cell(result: dict[str, Any]) -> str:
    if result["error"] is None:
        return "failed" if result["verdict"] == _FAILED else ""
    error = f"{result['error']:.1e}" if result["error"] else "0"
    return f"{error} > {result['limit']:g}" if result["verdict"] == _FAILED else error

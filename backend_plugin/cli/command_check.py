"""The part of `doctor` that checks a `vllm serve` command. It imports vLLM."""

from collections.abc import Iterator, Sequence

from backend_plugin.cli.doctor_report import DoctorReport
from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.host.current import current_device
from backend_plugin.host.startup.dry_run import estimate_arguments, refusals_of
from backend_plugin.host.startup.flags import judge_flags
from backend_plugin.host.startup.serve_command import parse_serve_command
from backend_plugin.host.startup.ways_to_fit import ways_to_fit


def check_command(words: Sequence[str], report: DoctorReport) -> Iterator[str]:
    """Fills in the report, and yields the name of each stage before it."""
    yield "reading the command"
    command = parse_serve_command(words)
    report.problems += command.server_problems()
    if command.model is None:
        report.unknown_arguments = bool(command.unknown)
        report.warnings.append("No model is named, so the engine's flags were not checked.")
        return
    yield "reading the model"
    report.model = {"name": command.model}
    with refusals_of(command.model):
        verdict = judge_flags(command.engine_arguments(), current_device())
    report.problems += [str(UnsupportedError(*problem)) for problem in verdict.problems]
    report.flags_to_drop = verdict.needless
    # The refused flags are left out, so that a problem with the model or the memory shows too.
    estimate = estimate_arguments(verdict.usable)
    report.device.update(estimate.rank)
    report.model.update(estimate.facts())
    try:
        report.model["cache_bytes"] = estimate.cache_bytes()
    except PluginError as error:
        report.problems.append(str(error))
        yield "looking for flags that make it fit"
        report.would_fit_with = list(ways_to_fit(verdict.usable, estimate))
    yield "timing the memory"
    report.speed = estimate.speed()

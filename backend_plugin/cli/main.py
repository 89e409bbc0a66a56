"""Parses the command line. Each subcommand is a module with `add_arguments` and `run`.

Only the module of the chosen subcommand is imported, so the proxy runs where the others'
dependencies are not installed. No module imports torch or vLLM before its `run` is called, because
`doctor` must start even where importing them fails.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from backend_plugin.core.errors import PluginError

_SUMMARIES = {
    "docs": "Print a page of the manual, or list the pages.",
    "doctor": "Check a `vllm serve` command: what it would use, and what would stop it.",
    "drift": "List what another vLLM would break, without installing it.",
    "proxy": "Serve the OpenAI API from separate prefill and decode instances.",
    "selftest": "Compare every op of the active device with the reference, and print a table.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    chosen = next((word for word in words if word in _SUMMARIES), None)
    parser = argparse.ArgumentParser(
        prog="backend-plugin", description="Tools for the vLLM plugin."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _SUMMARIES.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            _module_of(name).add_arguments(subparser)
    arguments, unknown = parser.parse_known_args(words)
    if arguments.command == "doctor":
        arguments.serve_words = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return _module_of(arguments.command).run(arguments)
    except PluginError as error:
        print(f"backend-plugin: {error}", file=sys.stderr)
        return 2


def _module_of(command: str) -> ModuleType:
    return import_module(f"backend_plugin.cli.{command}")

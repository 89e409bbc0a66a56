"""Parses the command line. Each subcommand is a module with `add_arguments` and `run`.

None imports torch or vLLM before it runs: `doctor` must start where they cannot.
"""

import argparse
import sys
from collections.abc import Sequence

from backend_plugin.cli import doctor, drift, proxy, selftest
from backend_plugin.core.errors import PluginError

_COMMANDS = {"doctor": doctor, "drift": drift, "proxy": proxy, "selftest": selftest}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="backend-plugin", description="Tools for the vLLM plugin."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments, unknown = parser.parse_known_args(argv)
    if arguments.command == "doctor" and arguments.model:
        arguments.vllm_flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return _COMMANDS[arguments.command].run(arguments)
    except PluginError as error:
        print(f"backend-plugin: {error}", file=sys.stderr)
        return 2

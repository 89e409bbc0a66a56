"""For `doctor`: reads a command line with the parser of `vllm serve`, and judges its flags."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.launchers import launcher
from vllm.utils.argparse_utils import FlexibleArgumentParser

from backend_plugin.core.errors import PluginError

_FILE_FLAGS = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs")


@dataclass(frozen=True)
class ServeCommand:
    parsed: Namespace
    model: str | None
    unknown: list[str]  # the words that vLLM's parser has no use for

    def engine_arguments(self) -> AsyncEngineArgs:
        return AsyncEngineArgs.from_cli_args(Namespace(**vars(self.parsed) | {"model": self.model}))

    def server_problems(self) -> Iterator[str]:
        """What the API server would stop at, before it starts an engine."""
        if self.unknown:
            # A value is left out if its flag is there, because it may be a secret.
            flags = [word.partition("=")[0] for word in self.unknown if word.startswith("-")]
            yield f"vllm serve does not know {', '.join(flags or self.unknown)}."
        parsed = self.parsed
        for name in _FILE_FLAGS:
            if (path := getattr(parsed, name)) and not Path(path).is_file():
                yield f"--{name.replace('_', '-')} names {path}, which is not a file."
        try:
            ServeSubcommand().validate(parsed)
            # This checks the parsers' names. A plugin adds some, which only the server loads.
            if not (parsed.tool_parser_plugin or parsed.reasoning_parser_plugin):
                launcher.validate_api_server_args(parsed)
        except Exception as error:
            yield _refusal(" ".join(map(str, error.args)).removeprefix("Error: "))


class _Parser(FlexibleArgumentParser):
    """Raises in place of exiting, and notes unknown words so that the rest can be checked."""

    def error(self, message: str) -> NoReturn:
        raise PluginError(_refusal(message))

    def parse_known_args(self, *args: Any, **kwargs: Any) -> tuple[Namespace, list[str]]:
        parsed, unknown = super().parse_known_args(*args, **kwargs)
        parsed.unknown_words = [*getattr(parsed, "unknown_words", ()), *unknown]
        return parsed, []


def parse_serve_command(words: Sequence[str]) -> ServeCommand:
    """`words` are what follows `vllm serve`."""
    parser = _Parser()
    serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    # Without a model vLLM would download one of its own choice, which nobody wants checked.
    serve.set_defaults(model=None)
    try:
        parsed = parser.parse_args(["serve", *words])
    except PluginError:
        raise
    except Exception as error:  # --config is read before argparse runs
        raise PluginError(_refusal(str(error))) from error
    unknown = vars(parsed).pop("unknown_words")
    return ServeCommand(parsed, parsed.model_tag or parsed.model, unknown)


def _refusal(message: str) -> str:
    return f"vllm serve would refuse this command: {message.rstrip('.')}."

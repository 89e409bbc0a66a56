"""Checks a quantization config field by field, so that one error can list every problem."""

import math
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped, import-not-found, unused-ignore]

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.integers import GROUP_MULTIPLE

# Each list holds the aliases of one format. vLLM renames an alias to the first in its list, unless
# the checkpoint's settings are only in a separate file, such as quantize_config.json.
GPTQ_NAMES = ("auto_gptq", "gptq", "gptq_marlin")
AWQ_NAMES = ("auto_awq", "awq", "awq_marlin")
# vLLM gives this name to a checkpoint whose quant_method is auto-round.
AUTO_ROUND_NAME = "inc"
# And this one to gpt-oss, whose quant_method is mxfp4.
# vllm-ascend's name for ModelSlim's checkpoints, and the file that marks one.
MODELSLIM_NAME, MODELSLIM_FILE = "ascend", "quant_model_description.json"
GPT_OSS_NAME = "gpt_oss_mxfp4"

ROUND_INSTEAD = "Serve the unquantized checkpoint with --quantization int8 or int4."

# One error lists at most this many problems.
_MOST_LISTED = 40
# A published config has at most one short pattern for each linear layer, far below these limits.
_MOST_PATTERNS = 100_000
_LONGEST_PATTERN = 100_000
# Compiling a pattern unrolls its counted repeats, such as {1000}, which multiply when nested.
_MOST_REPEATS = 100_000
_MATCH_SECONDS = 1
_LONG_LAYER_NAME = "model.language_model.layers.10.mlp.shared_expert.gate_up_proj"

_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel = 100, 2


class Field(NamedTuple):
    """The values that a config's field may have, and what the error says about any other."""

    accepts: Callable[[Any], bool]
    complaint: str = "{name} set to {value}"


def is_flag(value: Any) -> bool:
    return isinstance(value, int) and value in (0, 1)


def is_group_size(value: Any) -> bool:
    """A group size of -1 means that a whole row is one group."""
    return type(value) is int and (value == -1 or (value > 0 and value % GROUP_MULTIPLE == 0))


def is_block(value: Any) -> bool:
    """Whether it gives the outputs and the inputs that share a scale."""
    is_pair = isinstance(value, list) and len(value) == 2
    return is_pair and all(type(x) is int and x > 0 for x in value) and is_group_size(value[1])


def is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def one_of(*allowed: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, str) and value.lower() in allowed


HARMLESS = Field(lambda value: True)
OFF = Field(lambda value: not value)
FLAG = Field(is_flag)
NAMES = Field(is_names)
MAPPING = Field(lambda value: isinstance(value, dict))
BITS = Field(lambda value: type(value) is int and value in (4, 8), "{value}-bit weights ({name})")
GROUP_SIZE = Field(is_group_size, "groups of {value} ({name})")
BLOCK = Field(is_block, "blocks of {value} ({name})")


def shown(value: Any) -> str:
    """Shorten any value of a config to fit in an error message."""
    return _SHORT.repr(value).strip("'")


def given_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the fields that are null, which is how the tools write one that was not set."""
    return {name: value for name, value in config.items() if value is not None}


def field_problems(
    config: Mapping[str, Any], known: Mapping[str, Field], path: str = ""
) -> Iterator[str]:
    for name, value in given_fields(config).items():
        if name not in known:
            yield f"the unknown field {path}{shown(name)}"
        elif not known[name].accepts(value):
            yield known[name].complaint.format(name=path + name, value=shown(value))


def pattern_problems(patterns: list[str], path: str) -> Iterator[str]:
    if len(patterns) > _MOST_PATTERNS:
        yield f"more than {_MOST_PATTERNS} patterns in {path}"
        return
    for pattern in patterns:
        subject = f"the pattern {shown(pattern)} in {path}"
        if len(pattern) > _LONGEST_PATTERN or _repeats(pattern) > _MOST_REPEATS:
            yield f"{subject}, which is too large"
            continue
        try:
            regex.match(pattern, _LONG_LAYER_NAME, timeout=_MATCH_SECONDS)
        except TimeoutError:
            yield f"{subject}, which takes too long to match"
            return
        except Exception as error:  # Beside its own error, the parser raises several built-in ones.
            yield f"{subject}, which is not a regular expression ({error})"


def layer_matcher(pattern: str) -> Any:
    """Compile a pattern that `pattern_problems` accepts, with the library that vLLM uses."""
    return regex.compile(pattern)


def refuse_problems(kind: str, problems: list[str]) -> None:
    if problems:
        rest = len(problems) - _MOST_LISTED
        listed = problems[:_MOST_LISTED] + ([f"and {rest} more"] if rest > 0 else [])
        raise UnsupportedError(f"this {kind} checkpoint with {'; '.join(listed)}", ROUND_INSTEAD)


def _repeats(pattern: str) -> int:
    return math.prod(int(count[:9]) or 1 for count in re.findall(r"\{\s*0*(\d+)", pattern))

"""Rules for a request's own `mm_processor_kwargs`, checked before the processor runs.

Processors share no schema, so the rules go by the names of options, and by the values that the
model's own processor has for them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from numbers import Real
from typing import Any

MAX_DEPTH = 8
MAX_VALUES = 4096
# A numeric option may go up to this, or up to twice the model's own value if that is more.
MAX_NUMBER = 4096
MAX_TILES = 128
# The largest image that a request may keep the processor from shrinking.
MAX_UNSHRUNK_PIXELS = 2**25

# The encoder's weights fix these. Some other values would even run, on scrambled pixels.
_GEOMETRY = ("patch_size", "temporal_patch_size", "merge_size", "max_image_size")
_NORMALISATION = ("do_normalize", "do_rescale", "image_mean", "image_std", "rescale_factor")
_TILE_COUNT = re.compile("tiles|crops|patches|dynamic_patch|slice_nums")
_SCOPES = ("images_kwargs", "videos_kwargs", "audio_kwargs", "text_kwargs", "common_kwargs")

Settings = Mapping[str, Any]


def option_problems(
    options: Settings, own: Sequence[Settings], pixels: int, encoder_normalises: bool = False
) -> list[str]:
    """Why these options cannot be used, in a sentence each.

    `own` has the settings of each part of the model's processor, and `pixels` is the size of the
    request's largest image. If the `encoder_normalises`, it does so with the model's own values.
    """
    for count, (depth, _) in enumerate(_walk(options), start=1):
        if depth > MAX_DEPTH or count > MAX_VALUES:
            return [f"They may have {MAX_VALUES} values, nested {MAX_DEPTH} deep."]
    problems = [_problem(name, value, own, pixels) for name, value in _unscoped(options)]
    if encoder_normalises:
        problems += [
            f"{name} would not be honoured, unless the server has --no-mm-device-do-normalize."
            for name, value in _unscoped(options)
            if name in _NORMALISATION and not _normalises_as_usual(name, value, options, own)
        ]
    return [problem for problem in problems if problem]


def _normalises_as_usual(name: str, value: Any, options: Settings, own: Sequence[Settings]) -> bool:
    if name.startswith("do_"):
        # vLLM switches these off in the processor, but not within a scope such as images_kwargs.
        return value is True and name in options
    return _numbers(value) <= _own_numbers(own, [name])


def _problem(name: str, value: Any, own: Sequence[Settings], pixels: int) -> str | None:
    asked = _numbers(value)
    if name in _GEOMETRY and (fixed := _own_numbers(own, [name])):
        if asked <= fixed:
            return None
        return f"{name} cannot change: the model's encoder was built for {min(fixed)}."

    related = [name, "size", "max_pixels"] if name.endswith("_pixels") else [name]
    least = MAX_TILES if _TILE_COUNT.search(name) else MAX_NUMBER
    limit = max([least, *(2 * number for number in _own_numbers(own, related))])
    ceilings = _ceilings(name, value)
    if any(abs(number) > limit for number in asked - ceilings) and not name.endswith("_id"):
        return f"{name} may be at most {limit} for this model, to bound the processor's memory."
    keeps_size = any(number > limit for number in ceilings) or (name == "do_resize" and not value)
    if keeps_size and pixels > MAX_UNSHRUNK_PIXELS:
        return f"With this {name}, an image may have {MAX_UNSHRUNK_PIXELS} pixels, not {pixels}."
    return None


def _ceilings(name: str, value: Any) -> set[Any]:
    """Numbers that images are shrunk to but never enlarged to, so a large one costs nothing."""
    if name in ("max_pixels", "total_pixels"):
        return _numbers(value)
    if isinstance(value, Mapping) and (floor := _numbers(value.get("shortest_edge"))):
        others = (_numbers(part) for key, part in value.items() if key != "longest_edge")
        return _numbers(value.get("longest_edge")).difference(floor, *others)
    return set()


def _unscoped(options: Settings) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if name in _SCOPES and isinstance(value, Mapping):
            yield from _unscoped(value)
        else:
            yield str(name), value


def _own_numbers(own: Sequence[Settings], names: Sequence[str]) -> set[Any]:
    return _numbers([value for part in own for name, value in _unscoped(part) if name in names])


def _numbers(value: Any) -> set[Any]:
    leaves = (leaf for _, leaf in _walk(value))
    return {leaf for leaf in leaves if isinstance(leaf, Real) and not isinstance(leaf, bool)}


def _walk(value: Any, depth: int = 0) -> Iterator[tuple[int, Any]]:
    """The value and everything in it, outermost first, each with its depth."""
    yield depth, value
    if is_dataclass(value):  # transformers keeps sizes in one
        value = vars(value)
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _walk(part, depth + 1)

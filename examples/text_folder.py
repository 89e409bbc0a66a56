"""Reads a folder of text files, and cuts them into passages."""

import os
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# About 130 tokens of English, which is well within what the embedding model reads.
PASSAGE_CHARACTERS = 600


@dataclass(frozen=True)
class Passage:
    file: str  # relative to the folder
    text: str


def read_passages(folder: Path) -> list[Passage]:
    """Each file that cannot be used is left out, with a message that says why."""
    passages = []
    for path in _files(folder):
        # A name that is not UTF-8 could not be printed as it is.
        name = bytes(path.relative_to(folder)).decode(errors="replace")
        try:
            passages += [Passage(name, text) for text in cut(_read(path))]
        except UnicodeDecodeError:
            _skip(path, "it is not UTF-8. If it is text, save it as UTF-8")
        except ValueError as error:
            _skip(path, error)
        except OSError as error:
            _skip(path, error.strerror)
    return passages


def cut(text: str) -> list[str]:
    """Passages end where a sentence or a paragraph does, unless one sentence is too long."""
    passages: list[str] = []
    for sentence in re.split(r"(?<=[.!?])\s|\n\s*\n", text):
        for piece in textwrap.wrap(" ".join(sentence.split()), PASSAGE_CHARACTERS):
            if passages and len(passages[-1]) + len(piece) < PASSAGE_CHARACTERS:
                passages[-1] += f" {piece}"
            else:
                passages.append(piece)
    return passages


def _files(folder: Path) -> Iterator[Path]:
    """Those in subfolders too, but no hidden ones, such as .git's."""
    walk = os.walk(folder, onerror=lambda error: _skip(error.filename, error.strerror))
    for parent, subfolders, names in walk:
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _read(path: Path) -> str:
    if not path.is_file():
        raise ValueError("it is not a regular file")
    # By lines, so that a large binary file fails at its start, and is never held in memory.
    with path.open(encoding="utf-8-sig") as lines:
        text = "".join(lines)
    if "\0" in text:
        raise ValueError("it holds zero bytes. If it is text, save it as UTF-8")
    if not text.strip():
        raise ValueError("it is empty")
    return text


def _skip(path: Path, reason: object) -> None:
    print(f"Skipping {path}: {reason}.", file=sys.stderr)

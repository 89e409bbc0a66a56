"""Whisper's row: seconds of speech for each second of work, from samples to text."""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from benchmarks.retrieval.lab import OURS, Lab
from benchmarks.retrieval.models import WHISPER, folder, whisper_ctranslate2
from benchmarks.retrieval.results import Findings, Result, compared
from benchmarks.retrieval.speech import SECONDS, word_error, write_speech

_TITLE, _TARGET = f"whisper-small in int8, {SECONDS} s of speech", 1.2


def whisper(lab: Lab) -> Findings:
    starters = {
        OURS: lambda: lab.ours("vllm_transcriber", folder(WHISPER), quantization="int8"),
        "faster-whisper": lambda: lab.library("faster-whisper", whisper_ctranslate2(lab)),
    }
    with tempfile.TemporaryDirectory() as scratch:
        file = str(write_speech(Path(scratch)))
        with lab.started(starters) as contenders:
            measures = {name: partial(each.ask, file=file) for name, each in contenders.items()}
            for warm_up in measures.values():
                warm_up()
            turns = lab.in_turns(measures)
    results = {}
    for name, answers in turns.items():
        speeds = [SECONDS / each["seconds"] for each in answers]
        tokens = _span((each["tokens"] for each in answers), "d")
        error = _span((word_error(each["text"]) for each in answers), ".1%")
        work = f"{tokens} tokens, word error {error}"
        results[name] = Result(_TITLE, name, "int8, greedy", "× real time", speeds, work)
    yield from compared(results, _TARGET)


def _span(figures: Iterable[float], form: str) -> str:
    """One figure if the rounds agree, and else their range."""
    ordered = sorted(figures)
    return "–".join(dict.fromkeys(format(ordered[end], form) for end in (0, -1)))

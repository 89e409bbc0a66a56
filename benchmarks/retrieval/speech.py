"""The speech to transcribe, and how far a transcript is from it."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
from scipy.io import wavfile  # type: ignore[import-untyped]
from scipy.signal import resample_poly  # type: ignore[import-untyped]

from benchmarks.retrieval.contenders.transcriber import SAMPLE_RATE

SECONDS = 30
SCRIPT = (
    "The library opens early in the morning, and the first visitors come to read the newspapers. "
    "Later in the day, students fill the long tables near the windows and work until it gets dark. "
    "If you cannot find a book, ask at the front desk, and someone will look for it in the "
    "basement. You may keep most books for a month, but maps and old letters must stay in the "
    "building. Please remember to bring your card, and to close the door quietly "
    "when you leave in the evening."
)
_WORDS_PER_MINUTE = 165


def write_speech(folder: Path) -> Path:
    """The script's samples, in a file of numpy's. Silence fills them up to Whisper's window."""
    if shutil.which("espeak-ng") is None:
        raise SystemExit("The speech needs espeak-ng: run `make system-tools`.")
    wave, file = folder / "speech.wav", folder / "speech.npy"
    voice = ["-v", "en-us", "-s", str(_WORDS_PER_MINUTE)]
    subprocess.run(["espeak-ng", *voice, "-w", str(wave), SCRIPT], check=True)
    rate, levels = wavfile.read(wave)
    samples = resample_poly(levels / 2**15, SAMPLE_RATE, rate).astype(np.float32)
    if (silence := SECONDS * SAMPLE_RATE - len(samples)) < 0:
        raise SystemExit(f"This espeak-ng takes over {SECONDS} s for the script, so shorten that.")
    np.save(file, np.pad(samples, (0, silence)))
    return file


def word_error(transcript: str) -> float:
    """The words that were replaced, dropped or added, as a share of the script's."""
    said, heard = (re.findall(r"[\w']+", text.lower()) for text in (SCRIPT, transcript))
    edits = list(range(len(heard) + 1))
    for word in said:
        before, edits = edits, [edits[0] + 1]
        for place, guess in enumerate(heard):
            edits.append(min(before[place] + (word != guess), before[place + 1] + 1, edits[-1] + 1))
    return edits[-1] / len(said)

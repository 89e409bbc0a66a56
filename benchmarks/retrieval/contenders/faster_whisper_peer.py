"""faster-whisper in int8: greedy, with no timestamps, and told the language."""

import sys

from faster_whisper import WhisperModel  # type: ignore[import-not-found]

from benchmarks.contender import serve
from benchmarks.retrieval.contenders.transcriber import Samples, Transcriber


def _create(threads: int, folder: str) -> Transcriber:
    model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=threads)

    def transcribe(samples: Samples) -> tuple[str, int]:
        lazy, _ = model.transcribe(
            samples, language="en", beam_size=1, temperature=0, without_timestamps=True
        )
        segments = list(lazy)
        return "".join(each.text for each in segments), sum(len(each.tokens) for each in segments)

    return Transcriber(transcribe)


if __name__ == "__main__":
    serve(lambda: _create(int(sys.argv[1]), sys.argv[2]))

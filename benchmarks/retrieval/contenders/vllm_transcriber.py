"""An in-process vLLM engine that transcribes: greedy, with no timestamps, and told the language."""

import json
import sys

from benchmarks.contender import serve
from benchmarks.retrieval.contenders.transcriber import SAMPLE_RATE, Samples, Transcriber

_START = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def _create(folder: str, settings: str) -> Transcriber:
    from vllm import LLM, SamplingParams

    llm = LLM(folder, **json.loads(settings))
    greedy = SamplingParams(temperature=0, max_tokens=None)

    def transcribe(samples: Samples) -> tuple[str, int]:
        audio = {"prompt": "", "multi_modal_data": {"audio": (samples, SAMPLE_RATE)}}
        prompt = {"encoder_prompt": audio, "decoder_prompt": _START}
        (answer,) = llm.generate(prompt, greedy, use_tqdm=False)[0].outputs
        # faster-whisper does not count the token that ends the text.
        return answer.text, len(answer.token_ids) - (answer.finish_reason == "stop")

    return Transcriber(transcribe)


if __name__ == "__main__":
    serve(lambda: _create(*sys.argv[1:]))

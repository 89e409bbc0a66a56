"""ONNX Runtime GenAI, with the requests as one static batch. It does not detokenize."""

import json
import sys
import time

import numpy as np
import onnxruntime_genai  # type: ignore[import-not-found]

from benchmarks.contender import serve
from benchmarks.engines.requests import SAMPLING, random_prompts


class TimedGenerator:
    def __init__(self, model: str, threads: int) -> None:
        onnxruntime_genai.disable_telemetry_events()
        config = onnxruntime_genai.Config(model)
        decoder = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": decoder}}))
        self._model = onnxruntime_genai.Model(config)

    def __call__(
        self, requests: int, prompt: int, output: int, sampled: bool, seed: int, **_: object
    ) -> dict[str, float]:
        settings, length = onnxruntime_genai.GeneratorParams(self._model), prompt + output
        settings.set_search_options(
            batch_size=requests,
            min_length=length,
            max_length=length,
            do_sample=sampled,
            **SAMPLING if sampled else {},
        )
        prompts = np.array(random_prompts(requests, prompt, seed), np.int32)
        start, times = time.perf_counter(), []
        generator = onnxruntime_genai.Generator(self._model, settings)
        generator.append_tokens(prompts)
        while not generator.is_done():
            generator.generate_next_token()
            times.append(time.perf_counter() - start)
        assert len(times) == output, f"{len(times)} tokens came of {output}"
        return {"first": times[0], "last": times[-1]}


if __name__ == "__main__":
    serve(lambda: TimedGenerator(sys.argv[1], int(sys.argv[2])))

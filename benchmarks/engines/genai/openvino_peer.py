"""OpenVINO GenAI's pipeline for continuous batching. It does not detokenize."""

import itertools
import sys
import time

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai  # type: ignore[import-not-found]

from benchmarks.contender import serve
from benchmarks.engines.requests import SAMPLING, random_prompts


class TimedPipeline:
    def __init__(self, model: str, threads: int) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size, scheduler.enable_prefix_caching = 1, False
        scheduler.max_num_batched_tokens = 2048
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads}
        )
        self._ids = itertools.count()

    def __call__(
        self, requests: int, prompt: int, output: int, sampled: bool, seed: int, **_: object
    ) -> dict[str, float]:
        settings = openvino_genai.GenerationConfig(
            max_new_tokens=output, ignore_eos=True, do_sample=sampled, **SAMPLING if sampled else {}
        )
        prompts = [
            openvino.Tensor(np.array([ids])) for ids in random_prompts(requests, prompt, seed)
        ]
        start, first = time.perf_counter(), 0.0
        handles = [self._pipeline.add_request(next(self._ids), ids, settings) for ids in prompts]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            if not first and handles[0].can_read():
                first = time.perf_counter()
        last = time.perf_counter()
        tokens = sum(len(out.generated_ids) for handle in handles for out in handle.read_all())
        assert tokens == requests * output, f"{tokens} tokens came of {requests} x {output}"
        return {"first": first - start, "last": last - start}


if __name__ == "__main__":
    serve(lambda: TimedPipeline(sys.argv[1], int(sys.argv[2])))

"""An in-process vLLM engine that times what it is asked to. It serves us and vLLM's CPU build."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.contender import serve
from benchmarks.engines.requests import SAMPLING, random_prompts


class TimedEngine:
    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        from vllm import LLM

        self._llm = LLM(model, **settings)
        self._requests = 0

    def __call__(self, action: str, **arguments: Any) -> Any:
        return getattr(self, action)(**arguments)

    def generate(
        self,
        requests: int,
        prompt: int,
        output: int,
        sampled: bool,
        seed: int,
        clients: int | None = None,
    ) -> dict[str, float]:
        """Seconds to the first token and to the last. `clients` bounds the requests in flight."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        engine, prompts = self._llm.llm_engine, random_prompts(requests, prompt, seed)
        choice = SAMPLING if sampled else {"temperature": 0}
        params = SamplingParams(
            max_tokens=output, ignore_eos=True, output_kind=RequestOutputKind.DELTA, **choice
        )
        start, first, running, tokens = time.perf_counter(), 0.0, 0, 0
        while prompts or running:
            while prompts and running < (clients or requests):
                self._requests, running = self._requests + 1, running + 1
                engine.add_request(str(self._requests), {"prompt_token_ids": prompts.pop()}, params)
            for out in engine.step():
                tokens += len(out.outputs[0].token_ids)
                running -= out.finished
            if tokens and not first:
                first = time.perf_counter()
        assert tokens == requests * output, f"{tokens} tokens came of {requests} x {output}"
        return {"first": first - start, "last": time.perf_counter() - start}

    def chat(self, question: str, max_tokens: int) -> dict[str, float]:
        from vllm import SamplingParams

        params, start = SamplingParams(temperature=0, max_tokens=max_tokens), time.perf_counter()
        (out,) = self._llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
        return {"seconds": time.perf_counter() - start, "tokens": len(out.outputs[0].token_ids)}

    def mean_surprise(self, text: str, chunks: int, size: int) -> float:
        """As llama-perplexity scores a text: the second half of each chunk, given the first."""
        from vllm import SamplingParams

        ids = self._llm.get_tokenizer().encode(Path(text).read_bytes().decode(errors="replace"))
        if len(ids) < chunks * size:
            raise ValueError(f"{text} has {len(ids)} tokens, and {chunks * size} are needed")
        prompts: Any = [{"prompt_token_ids": ids[i * size : (i + 1) * size]} for i in range(chunks)]
        params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
        outputs: Any = self._llm.generate(prompts, params, use_tqdm=False)
        scores = [
            out.prompt_logprobs[place][out.prompt_token_ids[place]].logprob
            for out in outputs
            for place in range(size // 2 + 1, size)
        ]
        return -sum(scores) / len(scores)

    def call_worker(self, method: str) -> Any:
        return self._llm.collective_rpc(method)[0]

    def memory(self) -> dict[str, int]:
        """Resident bytes, now and at their highest."""
        status = Path("/proc/self/status").read_text()
        kilobytes = dict(re.findall(r"^(VmRSS|VmHWM):\s+(\d+)", status, re.MULTILINE))
        return {"now": int(kilobytes["VmRSS"]) * 1024, "peak": int(kilobytes["VmHWM"]) * 1024}


if __name__ == "__main__":
    serve(lambda: TimedEngine(sys.argv[1], json.loads(sys.argv[2])))

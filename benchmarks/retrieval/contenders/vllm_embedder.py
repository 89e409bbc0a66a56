"""An in-process vLLM engine that embeds. It serves us and vLLM's CPU build."""

import json
import re
import sys
from pathlib import Path

from benchmarks.contender import serve
from benchmarks.retrieval.contenders.embedder import MAX_TOKENS, Embedder


class EngineEmbedder(Embedder):
    def __init__(self, folder: str, settings: str) -> None:
        from vllm import LLM

        self._llm = LLM(folder, runner="pooling", **json.loads(settings))
        config = self._llm.llm_engine.model_config
        precision = config.quantization or str(config.dtype).removeprefix("torch.")
        super().__init__({precision: self._embed})

    def peak_bytes(self, calls: list[list[str]]) -> int:
        """The highest resident memory during these calls."""
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        self.seconds(calls)
        (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
        return int(kilobytes) * 1024

    def _embed(self, texts: list[str], batch: int | None) -> list[list[float]]:
        truncation = {"truncate_prompt_tokens": MAX_TOKENS}
        outputs = self._llm.embed(texts, use_tqdm=False, tokenization_kwargs=truncation)
        return [each.outputs.embedding for each in outputs]


if __name__ == "__main__":
    serve(lambda: EngineEmbedder(*sys.argv[1:]))

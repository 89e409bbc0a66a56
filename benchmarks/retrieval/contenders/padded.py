"""What a user writes around a bare encoder: sorting, tokenizing, padding and pooling."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

from benchmarks.retrieval.contenders.embedder import MAX_TOKENS

Inputs = dict[str, NDArray[np.int64]]
Floats = NDArray[np.float32]


def layouts(threads: int) -> dict[str, int]:
    """The number of streams, by name: all threads work on one batch, or each on its own."""
    return {f"{streams} × {threads // streams} threads": streams for streams in (1, threads)}


class PaddedEncoder:
    """It runs `streams` batches at a time."""

    def __init__(self, folder: str, encode: Callable[[Inputs], Floats], streams: int) -> None:
        tokenizer: Any = Tokenizer.from_file(f"{folder}/tokenizer.json")
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(max_length=MAX_TOKENS)
        self._tokenizer, self._encode = tokenizer.compile(), encode
        self._pool = ThreadPoolExecutor(streams) if streams > 1 else None

    def __call__(self, texts: list[str], batch: int | None) -> Floats:
        if len(texts) == 1:
            return self._embed(texts)
        size = batch or len(texts)
        # By tokens, which leaves less padding than sorting by characters does.
        lengths = [len(each.ids) for each in self._tokenizer.encode_batch(texts, padding=None)]
        order = np.argsort(lengths)[::-1]
        batches = [[texts[i] for i in order[at : at + size]] for at in range(0, len(texts), size)]
        parts = self._pool.map(self._embed, batches) if self._pool else map(self._embed, batches)
        return np.concatenate(list(parts))[np.argsort(order)]

    def _embed(self, texts: list[str]) -> Floats:
        encodings = self._tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encodings], np.int64)
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None].astype(np.float32) @ self._encode(inputs))[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

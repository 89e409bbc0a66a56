"""sentence-transformers on torch, in each precision that is named. It sorts by length itself."""

import sys

import torch
from sentence_transformers import SentenceTransformer

from benchmarks.contender import serve
from benchmarks.retrieval.contenders.embedder import Embed, Embedder


def _encoder(folder: str, precision: str) -> Embed:
    model = SentenceTransformer(folder, device="cpu").to(getattr(torch, precision))
    return lambda texts, batch: model.encode(texts, batch_size=batch or len(texts))


def _create(threads: int, folder: str, *precisions: str) -> Embedder:
    torch.set_num_threads(threads)
    return Embedder({precision: _encoder(folder, precision) for precision in precisions})


if __name__ == "__main__":
    serve(lambda: _create(int(sys.argv[1]), *sys.argv[2:]))

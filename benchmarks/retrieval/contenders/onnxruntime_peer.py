"""ONNX Runtime, which has no bfloat16 kernels for x86. The file decides the precision."""

import sys

import onnxruntime  # type: ignore[import-not-found]

from benchmarks.contender import serve
from benchmarks.retrieval.contenders.embedder import Embedder
from benchmarks.retrieval.contenders.padded import PaddedEncoder, layouts


def _encoder(folder: str, file: str, threads: int, streams: int) -> PaddedEncoder:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads // streams
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return PaddedEncoder(folder, lambda inputs: session.run(None, inputs)[0], streams)


def _create(threads: int, folder: str, file: str, precision: str) -> Embedder:
    return Embedder(
        {
            f"{precision}, {layout}": _encoder(folder, file, threads, streams)
            for layout, streams in layouts(threads).items()
        }
    )


if __name__ == "__main__":
    serve(lambda: _create(int(sys.argv[1]), *sys.argv[2:]))

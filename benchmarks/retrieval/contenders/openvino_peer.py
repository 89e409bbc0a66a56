"""OpenVINO, on the ONNX file. That is faster than its own conversion of the torch model."""

import sys
import threading

import openvino  # type: ignore[import-not-found]

from benchmarks.contender import serve
from benchmarks.retrieval.contenders.embedder import Embedder
from benchmarks.retrieval.contenders.padded import Floats, Inputs, PaddedEncoder, layouts


def _encoder(folder: str, file: str, threads: int, streams: int, precision: str) -> PaddedEncoder:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": str(streams),
    }
    model, own = openvino.Core().compile_model(file, "CPU", settings), threading.local()

    def encode(inputs: Inputs) -> Floats:
        if not hasattr(own, "request"):
            own.request = model.create_infer_request()
        if streams == 1:
            return own.request.infer(inputs, share_inputs=True, share_outputs=True)[0]
        own.request.start_async(inputs, share_inputs=True)
        own.request.wait()
        return own.request.get_output_tensor(0).data

    return PaddedEncoder(folder, encode, streams)


def _create(threads: int, folder: str, file: str) -> Embedder:
    precisions = {"float32": "f32"}
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        precisions["bfloat16"] = "bf16"
    return Embedder(
        {
            f"{name}, {layout}": _encoder(folder, file, threads, streams, precision)
            for name, precision in precisions.items()
            for layout, streams in layouts(threads).items()
        }
    )


if __name__ == "__main__":
    serve(lambda: _create(int(sys.argv[1]), *sys.argv[2:]))

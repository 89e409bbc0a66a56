"""The models, in the form that each contender reads."""

import subprocess
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks.engines.work import kept
from benchmarks.retrieval.lab import Lab

MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-small"


@cache
def folder(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def minilm_onnx(int8: bool = False) -> Path:
    file = "onnx/model_quantized.onnx" if int8 else "onnx/model.onnx"
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))


def whisper_ctranslate2(lab: Lab) -> Path:
    def convert(output: Path) -> None:
        converter = lab.program("faster-whisper", "ct2-transformers-converter")
        flags = [f"--model={folder(WHISPER)}", f"--output_dir={output}", "--quantization=int8"]
        copied = ["--copy_files", "tokenizer.json", "preprocessor_config.json"]
        subprocess.run([str(converter), *flags, "--force", *copied], check=True)

    return kept(lab.models / "whisper-small-ctranslate2-int8", convert)

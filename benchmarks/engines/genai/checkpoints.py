"""Converts a checkpoint with each peer's own tools, and writes one with experts that both take."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.engines.work import model_folder

# The builders must download nothing, and must not report their use.
QUIET = {"HF_HUB_OFFLINE": "1", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}
# The second four of LFM2-8B-A1B's 24 layers. Both peers' converters hold a model in float32.
_LFM2_8B = {
    "model_type": "lfm2_moe",
    "vocab_size": 65536,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_dense_layers": 0,
    "layer_types": ["conv", "conv", "full_attention", "conv"],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1792,
}


def write_experts(folder: Path) -> None:
    """With seeded weights. The peers need some tokenizer beside them, and never call it."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**_LFM2_8B)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Each token then keeps a direction of its own, and the routers use all the experts.
    model.get_input_embeddings().weight.data.normal_()
    model.save_pretrained(folder)
    for file in model_folder("135M").glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)


def write_openvino(python: Path, source: Path, kind: str, target: Path) -> None:
    """`kind` is fp16, which OpenVINO computes in bfloat16 where the CPU can, or int4."""
    grouping = ["--group-size", "64", "--ratio", "1", "--sym"] if kind == "int4" else []
    task = ["--task", "text-generation-with-past", "--weight-format", kind, *grouping]
    _run(python.with_name("optimum-cli"), "export", "openvino", "-m", source, *task, target)


def write_onnxruntime(python: Path, source: Path, kind: str, target: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        folders: list[str | Path] = ["-i", source, "-o", target, "-c", cache]
        _run(python, "-m", "onnxruntime_genai.models.builder", *folders, "-p", kind, "-e", "cpu")


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, env={**os.environ, **QUIET}, stdout=subprocess.DEVNULL)

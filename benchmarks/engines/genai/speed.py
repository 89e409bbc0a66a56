"""Tokens per second, against OpenVINO GenAI and ONNX Runtime GenAI."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.contender import StoppedContender
from benchmarks.engines.genai import checkpoints
from benchmarks.engines.lab import Engine, Lab
from benchmarks.engines.report import Comparison
from benchmarks.engines.speed import compare_speeds
from benchmarks.engines.work import (
    BATCH,
    DECODE,
    PREFILL,
    SAMPLED_BATCH,
    SHORT_PREFILL,
    Work,
    model_folder,
)

_PEERS = {
    "openvino": ("OpenVINO GenAI", checkpoints.write_openvino),
    "onnxruntime": ("ONNX Runtime GenAI", checkpoints.write_onnxruntime),
}
_DENSE_WORK = {"Decode": DECODE, "Prefill 2048": PREFILL, "16 × (256 in, 64 out)": BATCH}


def genai_bfloat16(lab: Lab) -> Iterator[Comparison]:
    """ONNX Runtime has no kernels for 16-bit floats on these CPUs."""
    with lab.ours("360M") as ours:
        peers = {"openvino": "fp16"}
        yield from _compare(lab, ours, "360M", model_folder("360M"), peers, _DENSE_WORK)


def genai_int4(lab: Lab) -> Iterator[Comparison]:
    titled = {**_DENSE_WORK, "16 × (256 in, 64 out) with sampling": SAMPLED_BATCH}
    works = {f"{title}, int4": work for title, work in titled.items()}
    with lab.ours("360M", quantization="int4") as ours:
        peers = dict.fromkeys(_PEERS, "int4")
        yield from _compare(lab, ours, "360M", model_folder("360M"), peers, works)


def genai_experts(lab: Lab) -> Iterator[Comparison]:
    source, model = lab.kept("lfm2-moe", checkpoints.write_experts), "4 layers of LFM2-8B-A1B"
    works = {f"Decode, {model} in int4": DECODE, f"Prefill 512, {model} in int4": SHORT_PREFILL}
    with lab.ours(
        source, quantization="int4", skip_tokenizer_init=True, max_model_len=4096
    ) as ours:
        yield from _compare(lab, ours, source.name, source, dict.fromkeys(_PEERS, "int4"), works)


def _compare(
    lab: Lab,
    ours: Engine,
    name: str,
    source: Path,
    kinds: Mapping[str, str],
    works: Mapping[str, Work],
) -> Iterator[Comparison]:
    with ExitStack() as stack:
        peers = [stack.enter_context(_start(lab, *one, name, source)) for one in kinds.items()]
        ours.warmed()
        for title, work in works.items():
            for engine in (ours, *peers):  # the peers build kernels for each new shape
                engine.generate(work)
            own, *others = lab.speeds(work, ours, *peers)
            for peer, theirs in zip(kinds, others, strict=True):
                yield compare_speeds(title, own, _PEERS[peer][0], theirs, 1)


def _start(lab: Lab, peer: str, kind: str, name: str, source: Path) -> Engine:
    python = lab.peers / f"peer-{peer}-genai/bin/python"
    model = lab.kept(f"{name}-{peer}-{kind}", partial(_PEERS[peer][1], python, source, kind))
    command: list[str | Path] = [
        python,
        "-m",
        f"{__package__}.{peer}_peer",
        model,
        str(lab.threads),
    ]
    return Engine(StoppedContender(command, checkpoints.QUIET))

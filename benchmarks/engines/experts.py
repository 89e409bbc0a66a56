"""Quantized mixture-of-experts models: their memory in full, and the speed of a third of each."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.engines import seeded_experts as seeded
from benchmarks.engines.lab import Lab
from benchmarks.engines.report import Comparison
from benchmarks.engines.resources import peak_memory, predicted_weight_bytes
from benchmarks.engines.speed import compare_speeds
from benchmarks.engines.work import DECODE, SHORT_PREFILL, cache_bytes_per_token

_SETTINGS: dict[str, Any] = {"skip_tokenizer_init": True, "max_model_len": 2048}
# Both engines hold the model at once, and llama.cpp needs its file in the page cache too.
_QWEN3_LAYERS, _GPT_OSS_LAYERS = 16, 8


def qwen3_memory(lab: Lab) -> Iterator[Comparison]:
    folder = seeded.write_config(lab.models / "qwen3-30b", seeded.QWEN3_30B)
    yield _memory(lab, "Qwen3-30B-A3B in int4", folder, quantization="int4", load_format="dummy")


def gpt_oss_memory(lab: Lab) -> Iterator[Comparison]:
    yield _memory(lab, "gpt-oss-20b", _gpt_oss(lab, seeded.GPT_OSS_20B["num_hidden_layers"]))


def qwen3_speed(lab: Lab) -> Iterator[Comparison]:
    write = partial(seeded.write_qwen3_gguf, layers=_QWEN3_LAYERS)
    file = lab.kept(f"qwen3-{_QWEN3_LAYERS}-layers.gguf", write)
    yield from _speeds(lab, f"{_QWEN3_LAYERS} layers of Qwen3-30B-A3B in Q4_0", file, file)


def gpt_oss_speed(lab: Lab) -> Iterator[Comparison]:
    write = partial(seeded.write_gpt_oss_gguf, layers=_GPT_OSS_LAYERS)
    file = lab.kept(f"gpt-oss-{_GPT_OSS_LAYERS}-layers.gguf", write)
    title = f"{_GPT_OSS_LAYERS} layers of gpt-oss-20b"
    yield from _speeds(lab, title, _gpt_oss(lab, _GPT_OSS_LAYERS), file)


def _gpt_oss(lab: Lab, layers: int) -> Path:
    return lab.kept(f"gpt-oss-{layers}-layers", partial(seeded.write_gpt_oss, layers=layers))


def _memory(lab: Lab, title: str, folder: Path, **settings: str) -> Comparison:
    weights = predicted_weight_bytes(folder, settings.get("quantization"))
    start = partial(lab.ours, folder, **_SETTINGS, **settings)
    cache = cache_bytes_per_token(folder)
    return peak_memory(lab, title, start, SHORT_PREFILL.prompt, weights, cache, target=1.1)


def _speeds(lab: Lab, title: str, model: Path, file: Path) -> Iterator[Comparison]:
    with lab.ours(model, **_SETTINGS) as ours:
        ours.warmed()
        for name, work, target in (("Decode", DECODE, 1.2), ("Prefill 512", SHORT_PREFILL, 1.3)):
            own, theirs = lab.speeds(work, ours, lab.llama_on(file))
            yield compare_speeds(f"{name}, {title}", own, "llama.cpp", theirs, target)

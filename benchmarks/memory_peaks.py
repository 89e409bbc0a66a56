"""Compares how far resident memory rises under hard workloads with what start-up set aside.

Each workload gets a new process. The KV cache is small, and its bytes are left out of the rise.
"""

import argparse
import multiprocessing
import os
import random
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.engines.work import model_folder

# Starts an engine, and returns it with the work to measure.
Workload = Callable[[Path], tuple[Any, Callable[[], object]]]

_NUMBERS = random.Random(0)


def ngram_drafts(folder: Path) -> tuple[Any, Callable[[], object]]:
    """128 sampling requests with 4 ngram drafts, and a vocabulary of 250k"""
    drafting = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
    llm = _random_llama(_config(folder, 250_000), speculative_config=drafting)
    # With so few tokens allowed, the text repeats and drafts are found.
    sampling = {"logprobs": 5, "top_p": 0.9, "allowed_token_ids": [11, 12]}
    return llm, lambda: _generate(llm, [[11, 12] * 4] * 128, max_tokens=8, **sampling)


def eagle3_drafts(folder: Path) -> tuple[Any, Callable[[], object]]:
    """256 requests with an EAGLE3 head that drafts only while it pays, and a vocabulary of 64k"""
    shape: dict[str, Any] = {"vocab_size": 64_000, "hidden_size": 512}
    head: dict[str, Any] = {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLMEagle3"]}
    head_folder = _config(folder / "head", **shape, **head, draft_vocab_size=64_000)
    drafting = {"method": "eagle3", "model": head_folder, "num_speculative_tokens": 3}
    llm = _random_llama(_config(folder, **shape, num_hidden_layers=8), speculative_config=drafting)
    return llm, lambda: _generate(llm, [_tokens(8) for _ in range(256)], max_tokens=40)


def prompt_logprobs(folder: Path) -> tuple[Any, Callable[[], object]]:
    """Prompt logprobs on 2,500 tokens, four times, and a vocabulary of 152k"""
    llm = _random_llama(_config(folder, 151_936))
    prompts = [_tokens(2500) for _ in range(4)]
    return llm, lambda: _generate(llm, prompts, max_tokens=1, prompt_logprobs=5)


def every_batch_size(folder: Path) -> tuple[Any, Callable[[], object]]:
    """SmolLM2-135M, from full steps of prompts down through every batch size that is replayed"""
    from vllm import SamplingParams

    llm = _engine(model_folder("135M"), max_model_len=2048)
    params = [SamplingParams(max_tokens=5 * index + 1, ignore_eos=True) for index in range(64)]
    prompts = [{"prompt_token_ids": _tokens(40)} for _ in params]
    return llm, lambda: llm.generate(prompts, params, use_tqdm=False)


def images(folder: Path) -> tuple[Any, Callable[[], object]]:
    """SmolVLM-256M on two images of the largest size, without the cache of processed images"""
    from PIL import Image
    from vllm import SamplingParams

    llm = _engine("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_cache_gb=0)
    pictures = [Image.new("RGB", (2048, 2048), colour) for colour in ("red", "blue")]
    prompts = [{"prompt": "<image>What?", "multi_modal_data": {"image": one}} for one in pictures]
    return llm, lambda: llm.generate(prompts, SamplingParams(max_tokens=4), use_tqdm=False)


_WORKLOADS: dict[str, Workload] = {
    workload.__name__: workload
    for workload in (ngram_drafts, eagle3_drafts, prompt_logprobs, every_batch_size, images)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=_WORKLOADS)
    names = parser.parse_args().only or _WORKLOADS
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    print("| Workload | Rise, MiB | Set aside, MiB | Share |\n|---|---|---|---|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, (rise, promised) in zip(names, pool.map(_measure, names), strict=True):
            figures = f"{rise / 2**20:.0f} | {promised / 2**20:.0f} | {rise / promised:.2f}"
            print(f"| {_WORKLOADS[name].__doc__} | {figures} |", flush=True)


def _measure(name: str) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        llm, work = _WORKLOADS[name](Path(folder))
        from backend_plugin.host.sizing.step_memory import activation_bytes

        runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
        runner.device.claim_blocks(runner.cache.tensors, slice(None))
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = _status_bytes("VmRSS")
        work()
        drafter = runner.drafter.model if runner.drafter else None
        promised = activation_bytes(runner.config, runner.model, drafter, runner.device)
        return _status_bytes("VmHWM") - before, promised


def _status_bytes(name: str) -> int:
    (kilobytes,) = re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def _config(folder: Path, vocab_size: int, **changes: Any) -> str:
    from transformers import AutoConfig

    small = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    usual = {"num_hidden_layers": 2, "architectures": ["LlamaForCausalLM"], **small}
    config = AutoConfig.for_model(
        "llama", vocab_size=vocab_size, max_position_embeddings=4096, **usual | changes
    )
    config.save_pretrained(folder)
    return str(folder)


def _engine(model: str | Path, **settings: Any) -> Any:
    from vllm import LLM

    return LLM(str(model), kv_cache_memory_bytes=2**29, **settings)


def _random_llama(folder: str, **settings: Any) -> Any:
    if settings.get("speculative_config", {}).get("method") == "ngram":
        settings["additional_config"] = {"adaptive_drafting": False}
    return _engine(folder, load_format="dummy", skip_tokenizer_init=True, **settings)


def _tokens(count: int) -> list[int]:
    return _NUMBERS.choices(range(1000, 40000), k=count)


def _generate(llm: Any, prompts: list[list[int]], **sampling: Any) -> object:
    from vllm import SamplingParams

    params = SamplingParams(ignore_eos=True, detokenize=False, **sampling)
    return llm.generate([{"prompt_token_ids": one} for one in prompts], params, use_tqdm=False)


if __name__ == "__main__":
    main()

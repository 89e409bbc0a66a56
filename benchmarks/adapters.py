"""Measures the throughput of requests on LoRA adapters, as a share of the base model's.

Two engines take turns: one without --enable-lora, and one whose requests are spread over adapters
on every linear layer. Each request has its own random prompt, so none hits the prefix cache.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from backend_plugin.system.machine import Machine
from benchmarks.contender import Contender, serve

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TARGET = 0.85
_CONTENDER = "contender"
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank


def write_adapters(model: str, folder: Path, count: int, rank: int) -> list[str]:
    """Their values are random, and small enough to leave the model's activations as they are."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    shapes = {}
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.Linear) and layer is not network.get_output_embeddings():
            shapes[f"base_model.model.{name}.lora_A.weight"] = rank, layer.in_features
            shapes[f"base_model.model.{name}.lora_B.weight"] = layer.out_features, rank
    torch.manual_seed(0)
    paths = [folder / str(number) for number in range(count)]
    for path in paths:
        path.mkdir()
        factors = {name: 0.02 * torch.randn(shape) for name, shape in shapes.items()}
        save_file(factors, path / "adapter_model.safetensors")
        (path / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return [str(path) for path in paths]


class AdapterEngine:
    """The contender's side. Requests take the adapters in turn."""

    def __init__(self, model: str, settings: dict[str, Any], paths: Sequence[str]) -> None:
        from vllm import LLM
        from vllm.lora.request import LoRARequest

        self._engine = LLM(model, **settings).llm_engine
        self._adapters = [LoRARequest(path, number, path) for number, path in enumerate(paths, 1)]

    def __call__(self, requests: int, prompt: int, output: int, seed: int) -> dict[str, float]:
        """The seconds until every request has a token, from then to the end, and in all."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        numbers, vocabulary = random.Random(seed), self._engine.model_config.get_vocab_size()
        params = SamplingParams(
            temperature=0, max_tokens=output, ignore_eos=True, output_kind=RequestOutputKind.DELTA
        )
        start = time.perf_counter()
        for index in range(requests):
            tokens: Any = {"prompt_token_ids": numbers.choices(range(vocabulary), k=prompt)}
            adapter = self._adapters[index % len(self._adapters)] if self._adapters else None
            self._engine.add_request(f"{seed}-{index}", tokens, params, lora_request=adapter)
        answering, prefilled, generated = set[str](), start, 0
        while self._engine.has_unfinished_requests():
            outputs: Any = self._engine.step()
            generated += sum(len(out.outputs[0].token_ids) for out in outputs)
            if len(answering) < requests:
                answering.update(out.request_id for out in outputs)
                prefilled = time.perf_counter()
        assert generated == requests * output, f"{generated} tokens came of {requests} x {output}"
        end = time.perf_counter()
        return {"Prefill": prefilled - start, "Decode": end - prefilled, "Whole": end - start}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    counts = {
        "requests": 16,
        "adapters": 8,
        "rank": 16,
        "prompt": 128,
        "output": 128,
        "rounds": 5,
        "threads": Machine().default_threads(),
    }
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if min(vars(arguments)[name] for name in counts) < 1 or arguments.output < 2:
        parser.error("--output must be at least 2, and every other number at least 1")
    if arguments.rank > _RANKS[-1]:
        parser.error(f"--rank must be at most {_RANKS[-1]}")
    return arguments


def _start(arguments: argparse.Namespace, paths: Sequence[str]) -> Contender:
    settings = {
        "dtype": "bfloat16",
        "quantization": arguments.quantization,
        "max_model_len": arguments.prompt + arguments.output,
        "max_num_seqs": arguments.requests,
        "additional_config": {"threads": arguments.threads},
    }
    if paths:
        rank = min(rank for rank in _RANKS if rank >= arguments.rank)
        settings |= {"enable_lora": True, "max_loras": len(paths), "max_lora_rank": rank}
    given = json.dumps([arguments.model, settings, paths])
    command = [sys.executable, "-m", "benchmarks.adapters", _CONTENDER, given]
    return Contender(command, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})


def main() -> None:
    arguments = _parse_arguments()
    work = {name: vars(arguments)[name] for name in ("requests", "prompt", "output")}
    with tempfile.TemporaryDirectory() as folder:
        paths = write_adapters(arguments.model, Path(folder), arguments.adapters, arguments.rank)
        sides = [_start(arguments, []), _start(arguments, paths)]
        # The first round loads the adapters and records the passes, and does not count.
        _, *turns = [
            [side.ask(**work, seed=seed) for side in sides] for seed in range(1 + arguments.rounds)
        ]
        for side in sides:
            side.close()

    print(
        f"{arguments.model}, {arguments.threads} threads: {arguments.requests} requests of "
        f"{arguments.prompt} + {arguments.output} tokens, on {arguments.adapters} adapters of rank "
        f"{arguments.rank}. The target for the whole is {TARGET:.0%}.\n"
    )
    print("| Part | Base model | With adapters | Share of the base model's throughput (range) |")
    print("|---|---|---|---|")
    for part in turns[0][0]:
        base, adapted = (statistics.median(turn[side][part] for turn in turns) for side in (0, 1))
        shares = [plain[part] / other[part] for plain, other in turns]
        print(
            f"| {part} | {base:.2f} s | {adapted:.2f} s "
            f"| {statistics.median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%}) |"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == [_CONTENDER]:
        serve(lambda: AdapterEngine(*json.loads(sys.argv[2])))
    else:
        main()

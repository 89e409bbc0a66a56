"""Measures the part of a step that more cores would not shorten.

Each model has its published depth and number of experts, but widths so small that its kernels cost
next to nothing. What is left is Python, and the fixed cost of each op.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.contender import StoppedContender, serve
from benchmarks.published_shapes import SHAPES, write_config

_CONTENDER = "contender"
_DECODE_STEPS, _PROMPT_TOKENS, _PROMPTS = 100, 80, 10
_NARROW = {
    "vocab_size": 256,
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 32),
    **dict.fromkeys(("head_dim", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}


class NarrowEngine:
    def __init__(self, name: str, replay: bool) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM

        fields = {key: _NARROW.get(key, value) for key, value in SHAPES[name].items()}
        with tempfile.TemporaryDirectory() as folder:
            self._engine = LLM(
                str(write_config(fields, Path(folder))),
                load_format="dummy",
                dtype="bfloat16",
                skip_tokenizer_init=True,
                max_model_len=256,
                max_num_seqs=4,
                additional_config={"replay": replay},
            ).llm_engine
        self._numbers = random.Random(0)

    def __call__(self) -> dict[str, float]:
        """The median milliseconds of whole steps, with vLLM's scheduler and the sampler."""
        prompts = [self._steps(_PROMPT_TOKENS + more, 1)[0] for more in range(_PROMPTS)]
        decodes = self._steps(1, _DECODE_STEPS)[1:]
        runner = self._engine.model_executor.driver_worker.worker.model_runner
        programs = runner.calls.replayer.programs.values() if runner.calls.replayer else ()
        return {
            "decode": statistics.median(decodes),
            "prompt": statistics.median(prompts),
            "torch ops": max((len(program.torch_calls) for program in programs), default=0),
        }

    def _steps(self, prompt: int, output: int) -> list[float]:
        from vllm import SamplingParams
        from vllm.inputs import TokensPrompt

        tokens = TokensPrompt(prompt_token_ids=self._numbers.choices(range(256), k=prompt))
        params = SamplingParams(temperature=0, max_tokens=output, ignore_eos=True)
        self._engine.add_request(str(self._numbers.random()), tokens, params)
        times = []
        while self._engine.has_unfinished_requests():
            start = time.perf_counter()
            self._engine.step()
            times.append(1e3 * (time.perf_counter() - start))
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-replay", action="store_true")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    command = [sys.executable, "-m", "benchmarks.serial_time", _CONTENDER]
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(
                closing(StoppedContender([*command, name, str(arguments.no_replay)], {}))
            )
            for name in SHAPES
        }
        # The first round records the passes, and does not count.
        _, *turns = [
            {name: engine.ask() for name, engine in engines.items()}
            for _ in range(1 + arguments.rounds)
        ]
    dense = next(iter(SHAPES))
    print(f"| Model | torch ops in a replay | Decode step | Over {dense}'s (range) | Prompt step |")
    print("|---|---|---|---|---|")
    for name in SHAPES:
        decode, prompt = (
            statistics.median(turn[name][kind] for turn in turns) for kind in ("decode", "prompt")
        )
        ratios = [turn[name]["decode"] / turn[dense]["decode"] for turn in turns]
        print(
            f"| {name} | {turns[-1][name]['torch ops']} | {decode:.2f} ms "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f}) "
            f"| {prompt:.2f} ms |"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == [_CONTENDER]:
        serve(lambda: NarrowEngine(sys.argv[2], sys.argv[3] == "False"))
    else:
        main()

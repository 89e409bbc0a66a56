"""Accepted length and speed-up of each speculation method, one request at a time, in turns."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.contender import Contender, serve


def contend(model: str, speculation: Any, options: Any) -> Callable[..., dict[str, float]]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        speculative_config=speculation,
        max_model_len=1024,
        max_num_seqs=1,
        enable_prefix_caching=False,
        disable_log_stats=False,
        additional_config=options,
    )

    def answer(question: str, max_tokens: int) -> dict[str, float]:
        params, start = SamplingParams(temperature=0, max_tokens=max_tokens), time.perf_counter()
        (output,) = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
        seconds = time.perf_counter() - start
        counters = {m.name: m.value for m in llm.get_metrics() if hasattr(m, "value")}
        return {
            "seconds": seconds,
            "tokens": len(output.outputs[0].token_ids),
            "drafts": counters.get("vllm:spec_decode_num_drafts", 0),
            "accepted": counters.get("vllm:spec_decode_num_accepted_tokens", 0),
        }

    return answer


def read_questions(path: Path) -> list[str]:
    """The first turn of each line, in MT-Bench's format."""
    try:
        rows = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
        return [row["turns"][0] for row in rows]
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"{path} is not JSON lines with a list `turns` in each: {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON lines, in MT-Bench's format")
    parser.add_argument("configs", nargs="+", help="each a --speculative-config")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--every", type=int, default=1, help="use every nth question")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--additional-config", default="{}")
    arguments = parser.parse_args()
    questions = read_questions(arguments.questions)[:: arguments.every]
    command = [sys.executable, "-m", "benchmarks.speculation", "--contender", arguments.model]
    configs = ["null", *arguments.configs]
    contenders = [Contender([*command, one, arguments.additional_config], {}) for one in configs]
    for contender in contenders:  # all finish starting before anything counts
        contender.ask(question="Hello", max_tokens=1)
    turns = [
        [one.ask(question=question, max_tokens=arguments.max_tokens) for one in contenders]
        for question in questions
    ]
    for contender in contenders:
        contender.close()

    print("| Method | Tokens/s | Speed-up | Accepted length | Steps with drafts |")
    print("|---|---|---|---|---|")
    speeds = []
    for config, runs in zip(configs, zip(*turns, strict=True), strict=True):
        tokens, last = sum(run["tokens"] for run in runs), runs[-1]
        speeds.append(tokens / sum(run["seconds"] for run in runs))
        length = f"{1 + last['accepted'] / last['drafts']:.2f}" if last["drafts"] else ""
        print(
            f"| {(json.loads(config) or {}).get('method', 'none')} | {speeds[-1]:.1f} "
            f"| {speeds[-1] / speeds[0]:.2f}x | {length} "
            f"| {last['drafts'] / (tokens - last['accepted']):.0%} |"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contender"]:
        serve(lambda: contend(sys.argv[2], *map(json.loads, sys.argv[3:5])))
    else:
        main()

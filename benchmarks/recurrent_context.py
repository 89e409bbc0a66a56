"""Time and memory of recurrent layers per decode step, at one context and at ten times that.

The model is Qwen3.5 with its real recurrent shapes, a narrow hidden size and random weights.
"""

import os
import statistics
import tempfile
import time
from typing import Any

_CONTEXTS, _STEPS, _ROUNDS = (800, 8000), 40, 3


def start_engine() -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from transformers import AutoConfig
    from vllm import LLM

    config = AutoConfig.for_model(
        "qwen3_5_text",
        architectures=["Qwen3_5ForCausalLM"],
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        num_hidden_layers=4,
        hidden_size=256,
        intermediate_size=256,
        vocab_size=512,
        num_attention_heads=4,
        num_key_value_heads=4,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return LLM(
            folder,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            max_model_len=_CONTEXTS[-1] + _STEPS,
            max_num_seqs=1,
            additional_config={"replay": False},  # which would pass over the timing hooks
        ).llm_engine


def main() -> None:
    engine = start_engine()
    from vllm import SamplingParams

    runner = engine.model_executor.driver_worker.worker.model_runner
    manager = engine.engine_core.engine_core.scheduler.kv_cache_manager
    layers = [layer for layer in runner.model.modules() if hasattr(layer, "mamba_type")]
    groups = runner.cache.groups_of([layer.prefix for layer in layers])
    state_bytes = sum(state[0].nbytes for state in layers[0].kv_cache)
    ticks: list[float] = []
    for layer in layers:
        layer.register_forward_pre_hook(lambda *_: ticks.append(-time.perf_counter()))
        layer.register_forward_hook(lambda *_: ticks.append(time.perf_counter()))

    times: dict[int, list[float]] = {context: [] for context in _CONTEXTS}
    held = dict.fromkeys(_CONTEXTS, 0)
    for context in _CONTEXTS * _ROUNDS:
        params = SamplingParams(max_tokens=_STEPS, ignore_eos=True)
        name = engine.add_request("request", {"prompt_token_ids": [7] * context}, params)
        while not engine.step():
            pass  # the prompt
        while engine.has_unfinished_requests():
            blocks = manager.get_block_ids(name)
            held[context] = sum(block > 0 for group in groups for block in blocks[group])
            ticks.clear()
            engine.step()
            times[context].append(sum(ticks))

    print("| Context | Recurrent layers per step | States held |")
    print("|---|---|---|")
    for context in _CONTEXTS:
        milliseconds = statistics.median(times[context]) * 1e3
        print(
            f"| {context} | {milliseconds:.2f} ms | {held[context] * state_bytes / 2**20:.1f} MiB |"
        )


if __name__ == "__main__":
    main()

"""Serves a tiny model with random weights on the active device, for `backend-plugin selftest`."""

import os
import tempfile
from typing import Any

import torch

from backend_plugin.core.device import Device

# The heads and the experts are of sizes that the vendors' fused ops take. Every token chooses all
# the experts, so that rounding cannot send it to another.
_CONFIG = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "mlp_only_layers": [0],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "initializer_range": 0.06,
}
# The longest prompt takes several steps and two blocks, while the others decode beside it.
_PROMPT_LENGTHS, _NEW_TOKENS = (5, 17, 140), 12
_ENGINE = {
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 2**25,
    "skip_tokenizer_init": True,
    "disable_log_stats": True,
}


def worst_choice(device: Device, dtype: torch.dtype) -> float:
    """How far the worst of its greedy tokens lies below the one that transformers would choose.

    The unit is the standard deviation of the logits, so a token chosen at random gives about 3.
    """
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**_CONFIG), dtype=torch.float32).eval()
    prompts = [torch.randint(model.config.vocab_size, [n]).tolist() for n in _PROMPT_LENGTHS]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        answers = _serve(folder, prompts, device, dtype)
    gaps = []
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        gaps.append((logits.amax(1) - logits[range(_NEW_TOKENS), answer]) / logits.std(1))
    return float(torch.cat(gaps).max())


def _serve(
    folder: str, prompts: list[list[int]], device: Device, dtype: torch.dtype
) -> list[list[int]]:
    from vllm import LLM, SamplingParams

    # This process already holds the device, and a Gaudi card serves only one.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    options: dict[str, Any] = {"bucket_growth": 1000} if device.capabilities.static_shapes else {}
    llm = LLM(folder, dtype=dtype, additional_config=options, **_ENGINE)
    # With a top-k of 1, the sampler runs in full and still gives the greedy token.
    params = SamplingParams(top_k=1, top_p=0.9, max_tokens=_NEW_TOKENS, ignore_eos=True)
    try:
        outputs = llm.generate([{"prompt_token_ids": x} for x in prompts], params, use_tqdm=False)
    finally:
        llm.llm_engine.engine_core.shutdown()
    return [list(output.outputs[0].token_ids) for output in outputs]

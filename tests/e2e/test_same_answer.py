"""On the CPU device, a token's logits are the same bits however they come to be computed."""

from contextlib import contextmanager

import pytest
import torch

from backend_plugin.runner.sampler import Sampler
from tests.support.engine import counter, generate, greedy, runner_of
from tests.support.hub import GPT2, SMOLLM
from tests.support.lightning import tiny_ling
from tests.support.quantized import quantized
from tests.support.scenarios import PROMPTS, press, small_engine, speculating_engine
from tests.support.scripted import NGRAM, Scripted
from tests.support.tiny_models import DENSE, FAMILIES, tiny_model

# No multiple of a vector's length, so that the ends of torch's loops fall inside the rows.
UNEVEN = {"intermediate_size": 136}
CASES = {
    # In float32, which hides no difference by rounding it away.
    **{name: (name, {}) for name in [*DENSE, *FAMILIES] if name not in ("llama3-rope", "qwen2")},
    "ling": ("ling", {}),
    "int8": ("qwen3-moe", {"quantization": "int8", "dtype": "bfloat16"}),
    "int4": ("qwen2", {"quantization": "int4", "kv_cache_dtype": "int8_per_token_head"}),
    "quantized-experts": ("qwen3-moe", {"checkpoint": "awq"}),
    "activation-order": ("qwen3-moe", {"checkpoint": "gptq-ordered"}),
    "float16": ("phi3", {"dtype": "float16"}),
    "gpt2": (GPT2, {}),
    "smollm": (SMOLLM, {"dtype": "bfloat16"}),
}
ON_EVERY_RELEASE = ("llama", "gemma2", "qwen3-next", "deepseek-v3", "jamba", "int4")
# Other cases call the same kernels as these.
EXHAUSTIVE = (
    "falcon-h1", "gemma3", "gpt2", "ling", "llama4", "longcat", "mistral", "nemotron-h", "phi3",
    "quantized-experts", "qwen3", "qwen3-moe", "qwen3.5", "smollm",
)  # fmt: skip
PARAMS = greedy(16, logprobs=None)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def logits(monkeypatch):
    """Fills with every row of logits that is sampled, under the tokens that it follows."""
    seen, choose = {}, Sampler.choose

    def remember(self, logits, rows):
        for row, own in zip(rows, logits, strict=True):
            seen.setdefault((*row.request.token_ids, *row.assumed), []).append(own.clone())
        return choose(self, logits, rows)

    monkeypatch.setattr(Sampler, "choose", remember)
    return seen


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case,
            marks=[pytest.mark.version_sensitive] * (case in ON_EVERY_RELEASE)
            + [pytest.mark.exhaustive] * (case in EXHAUSTIVE),
        )
        for case in CASES
    ],
)
def test_batches_chunks_cache_hits_preemption_drafts_threads_and_replay(case, logits):
    name, settings = CASES[case]
    settings = dict(settings)
    if kind := settings.pop("checkpoint", None):
        model, _ = quantized(tiny_model(name, moe_intermediate_size=96), kind)
    elif name == "ling":
        model = tiny_ling()
    else:
        model = name if "/" in name else tiny_model(name, **UNEVEN)
    # With a number of its own, the worker leaves the thread count to this test.
    with speculating_engine(model, NGRAM, options={"threads": 1}, **settings) as llm:
        runner = runner_of(llm)
        speculator, replayer = runner.speculator, runner.calls.replayer
        runner.speculator = runner.calls.replayer = None
        with threads(1):
            alone = [generate(llm, [prompt], PARAMS)[0] for prompt in PROMPTS]
        assert llm.reset_prefix_cache()
        runner.calls.replayer = replayer
        with threads(3):
            generate(llm, PROMPTS, PARAMS)
        assert llm.reset_prefix_cache()
        runner.speculator, speculator.proposer = speculator, Scripted(alone)
        press(llm, PARAMS)
        assert counter(llm, "spec_decode_num_accepted_tokens") > 10
        assert replayer.obstacle is None
        assert len(replayer.programs) > 1
        assert runner.calls.checked > 0
    for out in alone:
        tokens = [*out.prompt_token_ids, *out.outputs[0].token_ids]
        for length in range(len(out.prompt_token_ids), len(tokens)):
            first, *others = logits[tuple(tokens[:length])]
            assert len(others) >= 4
            assert all(torch.equal(first, other) for other in others)


def test_replay_can_be_turned_off():
    with small_engine(tiny_model("llama"), additional_config={"replay": False}) as llm:
        assert runner_of(llm).calls.replayer is None
        assert len(generate(llm, PROMPTS[:1])[0].outputs[0].token_ids) == 12

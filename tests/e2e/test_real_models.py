import pytest

from backend_plugin.devices.cpu.extension import load_extension
from tests.support.engine import assert_same, engine, generate, greedy, on_device, run_once
from tests.support.hub import GPT2, SMOLLM
from tests.support.tools import lack
from tests.support.truth import assert_matches_transformers

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "It was a cold morning, and the harbour was empty. " * 8 + "Then",
]


def scored():
    return greedy(logprobs=3, prompt_logprobs=2)


@pytest.mark.parametrize(
    ("device", "model"),
    [
        pytest.param("cpu", SMOLLM, marks=pytest.mark.smoke),
        pytest.param("cpu", GPT2, marks=pytest.mark.version_sensitive),
        pytest.param("reference", SMOLLM, marks=pytest.mark.exhaustive),
        ("reference", GPT2),
    ],
)
def test_float32_agrees_with_transformers(device, model):
    name, outputs = on_device(device, run_once, model, PROMPTS, scored(), max_num_batched_tokens=48)
    assert name == device
    assert all(len(out.prompt_logprobs) == len(out.prompt_token_ids) for out in outputs)
    assert_matches_transformers(model, outputs)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.5), ("float16", 0.08)])
def test_16_bit_types_stay_near_float32(dtype, tolerance):
    _, outputs = run_once(SMOLLM, PROMPTS[:2], dtype=dtype)
    assert outputs[0].outputs[0].text.startswith(" Paris")
    assert_matches_transformers(SMOLLM, outputs, tolerance)


def test_every_instruction_set_gives_the_same_answer():
    extension = load_extension()
    best, *others = extension.runnable_isas()
    if not others:
        lack(f"this CPU runs only the {best} kernels")
    with engine(SMOLLM, enable_prefix_caching=False) as llm:
        expected = generate(llm, PROMPTS, greedy(6))
        try:
            for isa in others:
                extension.select_isa(isa)
                assert_same(generate(llm, PROMPTS, greedy(6)), expected)
        finally:
            extension.select_isa(best)

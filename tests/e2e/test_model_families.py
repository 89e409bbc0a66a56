"""Each family, with chunked prefill, prefix hits and preemption."""

import pytest

from tests.support.drafters import tiny_step
from tests.support.engine import assert_same, generate, greedy, on_device
from tests.support.lightning import tiny_ling
from tests.support.scenarios import PROMPTS, press, run_under_pressure, small_engine
from tests.support.tiny_models import FAMILIES, tiny_model
from tests.support.truth import assert_matches_transformers

ASSEMBLED_FAMILIES = {"ling": tiny_ling, "step3.5": lambda: tiny_step().folder}
NAMES = [*FAMILIES, "deepseek-v32", *ASSEMBLED_FAMILIES]
# On the reference device, these would run no code that the other cases leave out.
NO_NEW_REFERENCE_OP = (
    "deepseek-v32",
    "jamba",
    "kimi-linear",
    "ling",
    "lfm2-moe",
    "llama4",
    "longcat",
    "mimo-v2",
    "olmo-hybrid",
)
# These run little of it that the others do not.
FEW_NEW_REFERENCE_OPS = ("falcon-h1", "gemma3", "nemotron-h", "qwen3-moe", "qwen3.5", "step3.5")
IN_BFLOAT16_IN_CI = ("llama", "qwen3-next", "granite-hybrid", "deepseek-v3")


def checkpoint_of(name):
    return ASSEMBLED_FAMILIES[name]() if name in ASSEMBLED_FAMILIES else tiny_model(name)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(
            pytest.param("cpu", name, marks=pytest.mark.version_sensitive)
            for name in NAMES
            if name != "jamba"
        ),
        # The newest release has no Mamba1, so no sample of the cases may leave it out.
        pytest.param("cpu", "jamba", marks=pytest.mark.smoke),
        *(
            pytest.param(
                "reference", name, marks=[pytest.mark.exhaustive] * (name in FEW_NEW_REFERENCE_OPS)
            )
            for name in NAMES
            if name not in NO_NEW_REFERENCE_OP
        ),
    ],
)
def test_family_agrees_with_transformers(device, name):
    model = checkpoint_of(name)
    assert_matches_transformers(model, on_device(device, run_under_pressure, model, device))


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        *((name, None) for name in IN_BFLOAT16_IN_CI),
        *(
            pytest.param(name, quantization, marks=pytest.mark.exhaustive)
            for name in NAMES
            for quantization in (None, "int4")
            if quantization or name not in IN_BFLOAT16_IN_CI
        ),
    ],
)
def test_in_bfloat16_nothing_that_the_scheduler_does_changes_a_bit(name, quantization):
    with small_engine(checkpoint_of(name), dtype="bfloat16", quantization=quantization) as llm:
        alone = [generate(llm, [prompt], greedy(16))[0] for prompt in PROMPTS]
        assert llm.reset_prefix_cache()
        assert_same(press(llm, greedy(16)), alone * 3, tolerance=0)

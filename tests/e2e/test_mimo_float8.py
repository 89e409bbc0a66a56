"""MiMo-V2 in FP8, whose blocks begin anew at each KV head and run on from its key to its value."""

from functools import cache

import pytest

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.core.errors import UnsupportedError
from tests.support.checkpoints import refusal
from tests.support.engine import assert_same, generate, inspect_in_process
from tests.support.estimate import estimate_model
from tests.support.float_checkpoints import mimo_in_shares
from tests.support.ranks import ranks
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model

# The published head sizes, with two KV heads in place of four.
SIZES = {
    **dict.fromkeys(["head_dim", "swa_head_dim"], 192),
    **dict.fromkeys(["v_head_dim", "swa_v_head_dim", "hidden_size"], 128),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 256),
    "initializer_range": 0.05,
}


@cache
def checkpoints(fused):
    return mimo_in_shares(tiny_model("mimo-v2", **SIZES), 2, fused)


def ask_doctor(model, count):
    with inspect_in_process():
        estimate_model(str(model), "float32", 256, ["--skip-tokenizer-init", f"-tp={count}"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("fused", "count"), [(False, 2), (True, 2), (True, 1)])
def test_it_answers_as_the_same_values_in_floats(fused, count):
    if count == 1 and is_open(VLLM.before("0.33")):
        pytest.skip("Before vLLM 0.33, a rank with several KV heads rounds their weights again.")
    model, twin = checkpoints(fused)
    ask_doctor(model, count)
    with small_engine(twin) as llm:
        expected = generate(llm, PROMPTS[1:4])
    with small_engine(model, **ranks(count)) as llm:
        assert_same(generate(llm, PROMPTS[1:4]), expected)


@pytest.mark.parametrize("count", [1, 4])
def test_separate_projections_need_a_rank_for_each_kv_head(count):
    model, _ = checkpoints(fused=False)
    with pytest.raises(UnsupportedError, match=r"MiMo-V2.*--tensor-parallel-size 2") as raised:
        ask_doctor(model, count)
    assert refusal(model, **ranks(count)) == str(raised.value)

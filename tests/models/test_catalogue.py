"""Every case in the catalogue has the outcome that it states, in `doctor` and in a real engine."""

import re
from dataclasses import replace

import pytest
from torch._dynamo.utils import counters

from backend_plugin.core.errors import PluginError
from tests.models.catalogue import CASES
from tests.models.checkpoints import write_checkpoint
from tests.support.checkpoints import refusal
from tests.support.engine import generate, generate_staggered, greedy, inspect_in_process
from tests.support.estimate import estimate_model
from tests.support.scenarios import small_engine
from tests.support.truth import assert_matches_transformers, random_prompts

PROMPTS = random_prompts(140, 1, 45, 7)
# This one shares most of its tokens with the first, and then goes its own way.
BRANCH = PROMPTS[0][:135] + PROMPTS[3]


def cases(wanted):
    return [
        pytest.param(case, id=case.name, marks=() if case.in_ci else pytest.mark.exhaustive)
        for case in CASES
        if wanted(case)
    ]


def ask_doctor(case, folder, *more_flags):
    flags = ["--skip-tokenizer-init", *(["--language-model-only"] if case.text_model else [])]
    with inspect_in_process():
        estimate_model(str(folder), "float32", 256, [*flags, *more_flags]).cache_bytes()


def start(case, folder):
    return small_engine(folder, language_model_only=bool(case.text_model))


@pytest.mark.parametrize("case", cases(lambda case: not case.refusal and not case.unchecked))
def test_it_agrees_with_transformers(case, tmp_path):
    write_checkpoint(case, tmp_path)
    ask_doctor(case, tmp_path)
    params = greedy(16, logprobs=5)
    counters.clear()
    with start(case, tmp_path) as llm:
        outputs = generate_staggered(llm, PROMPTS, params) + generate(llm, [BRANCH], params)
    assert_matches_transformers(str(tmp_path), outputs)
    # Some models ask for torch.compile, which would stall a request for seconds.
    assert not counters["frames"]


@pytest.mark.parametrize("case", cases(lambda case: case.refusal))
def test_it_is_refused_with_its_cause(case, tmp_path):
    write_checkpoint(case, tmp_path)
    cause = re.escape(f"does not support {case.refusal}")
    with pytest.raises(PluginError, match=cause):
        ask_doctor(case, tmp_path)
    with pytest.raises(PluginError, match=cause), start(case, tmp_path):
        pass


@pytest.mark.parametrize("case", cases(lambda case: case.unchecked))
def test_doctor_does_not_accept_what_vllm_cannot_start(case, tmp_path):
    assert case.failure
    write_checkpoint(case, tmp_path)
    with pytest.raises(PluginError, match=re.escape(case.failure)):
        ask_doctor(case, tmp_path)
    with pytest.raises(Exception, match=re.escape(case.failure)), start(case, tmp_path):
        pass


DORY = next(case for case in CASES if case.name == "dory")


@pytest.mark.exhaustive
def test_dory_as_transformers_saves_a_new_model_is_refused_with_the_tensors_name(tmp_path):
    write_checkpoint(replace(DORY, renamed=None), tmp_path)
    assert "no place for backbone.layers.0.lambda_1" in refusal(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fields", "count", "cause"),
    [
        ({}, 2, "Dory on several ranks"),
        ({"recurrent_kv_cache_mode": "last_loop"}, 1, "Dory with recurrent_kv_cache_mode"),
    ],
)
def test_the_limits_of_dory(tmp_path, fields, count, cause):
    write_checkpoint(replace(DORY, served_config=fields), tmp_path)
    with pytest.raises(PluginError, match=cause):
        ask_doctor(DORY, tmp_path, f"-tp={count}")
    assert cause in refusal(tmp_path, tensor_parallel_size=count)

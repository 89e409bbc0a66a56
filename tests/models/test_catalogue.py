"""Every case in the catalogue has the outcome that it states, in `doctor` and in a real engine."""

import re

import pytest
from torch._dynamo.utils import counters

from backend_plugin.core.errors import PluginError
from tests.models.catalogue import CASES
from tests.models.checkpoints import write_checkpoint
from tests.support.engine import generate, generate_staggered, greedy, inspect_in_process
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


def ask_doctor(case, folder):
    from backend_plugin.host.startup.dry_run import estimate_model

    flags = ["--skip-tokenizer-init", *(["--language-model-only"] if case.text_model else [])]
    with inspect_in_process():
        estimate_model(str(folder), "float32", 256, flags).cache_bytes()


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

import pytest

from tests.support.engine import greedy, run_once
from tests.support.tiny_models import DENSE, tiny_model
from tests.support.truth import assert_matches_transformers, random_prompts


@pytest.mark.version_sensitive
@pytest.mark.parametrize("name", DENSE)
def test_architecture_agrees_with_transformers(name):
    model = tiny_model(name)
    _, outputs = run_once(
        model,
        random_prompts(3, 70, 150),
        greedy(logprobs=3, prompt_logprobs=1),
        skip_tokenizer_init=True,
        max_num_batched_tokens=64,
        block_size=16,
    )
    assert [len(out.prompt_logprobs) for out in outputs] == [3, 70, 150]
    assert_matches_transformers(model, outputs)

"""On every architecture, each linear layer either takes an adapter as in peft, or is refused."""

import re

import pytest
from torch import nn

from tests.models.catalogue import CASES
from tests.models.checkpoints import write_checkpoint
from tests.support.adapters import answer, assert_follow, failure_in, named, write_adapter
from tests.support.engine import greedy, inspect_in_process
from tests.support.scenarios import small_engine
from tests.support.truth import ASSEMBLED, random_prompts

pytestmark = pytest.mark.exhaustive

PROMPTS = random_prompts(70, 7)
REFUSED_MODULE = re.compile(r"used: (?:its module )?(\S+) (?:cannot take|matches no|has factors)")


def without_numbers(name):
    return re.sub(r"\.\d+\.", ".", name)


@pytest.mark.parametrize(
    "case",
    [pytest.param(one, id=one.name) for one in CASES if not one.refusal and not one.unchecked],
)
def test_every_linear_layer_agrees_with_peft_or_is_refused(case, tmp_path, record_property):
    from vllm.config import ModelConfig

    write_checkpoint(case, tmp_path)
    with inspect_in_process():
        config = ModelConfig(str(tmp_path), skip_tokenizer_init=True, max_model_len=256)
    if not config._model_info.supports_lora:
        pytest.skip("vLLM refuses --enable-lora for this architecture.")
    base = ASSEMBLED.pop(str(tmp_path))
    # peft goes by the model's type to refuse some layers, or to move an adapter to the experts.
    modules = [
        name
        for name, layer in base.named_modules()
        if type(layer) is nn.Linear and not re.search(r"lm_head|\.experts\.", name)
    ]
    refused = set()
    with small_engine(tmp_path, enable_lora=True, language_model_only=bool(case.text_model)) as llm:
        for _ in modules[:]:
            adapter = write_adapter(base, 1, target_modules="|".join(map(re.escape, modules)))
            outputs = answer(llm, PROMPTS, [named(adapter), None], greedy(8, logprobs=5))
            if outputs[0].outputs[0].finish_reason != "error":
                break
            found = REFUSED_MODULE.search(failure_in(outputs[0]))
            assert found, failure_in(outputs[0])
            refused.add(without_numbers(found[1]))
            modules = [name for name in modules if without_numbers(name) not in refused]
            assert modules, refused
    record_property("refused", sorted(refused))
    ASSEMBLED[str(tmp_path)] = base
    assert_follow([adapter, tmp_path], outputs)

"""LoRA adapters on the padded runner."""

import torch
from torch._dynamo.utils import counters

from tests.support.adapters import answer, assert_follow, named, three_adapters
from tests.support.engine import greedy
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model


def test_adapters_come_and_go_without_a_new_graph(calls):
    model = tiny_model("llama")
    folders = three_adapters(model)
    torch.compiler.reset()
    counters.clear()
    settings = {
        "additional_config": {"bucket_growth": 1000},
        "max_model_len": 64,
        "max_num_batched_tokens": 16,
        "max_num_seqs": 3,
    }
    with small_engine(model, enable_lora=True, max_loras=2, **settings) as llm:
        # As without adapters: three shapes, for the first layer and for the others.
        assert calls["compile"] == 3 + 3
        adapters = [*map(named, folders), None]
        with torch.compiler.set_stance("fail_on_recompile"):
            outputs = answer(llm, [prompt[:40] for prompt in PROMPTS], adapters, greedy(6))
            alone = answer(llm, PROMPTS[1:2], [None], greedy(6))
    assert not counters["graph_break"]
    assert_follow([*folders, model], outputs)
    assert_follow([model], alone)

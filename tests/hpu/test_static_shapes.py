"""After warm-up, the card meets no new shape."""

import random

import pytest
import torch
from torch._dynamo.utils import counters

from tests.hpu.graphs import assert_caches_stay_in_place, recording_graphs
from tests.support import drafters
from tests.support.engine import counter, generate_staggered, greedy, runner_of
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers


def mixed_workload(llm, count):
    """Requests arrive at random, and some share a prefix, sample or ask for prompt logprobs."""
    core, chance = llm.llm_engine, random.Random(0)
    sent = finished = 0
    for step in range(5000):
        for _ in range(min(chance.choice([0, 0, 1, 2]), count - sent)):
            length = min(int(chance.lognormvariate(3.2, 0.9)) + 1, 110)
            prompt = [chance.randrange(10, 500) for _ in range(length)]
            if chance.random() < 0.2:
                prompt[:64] = PROMPTS[0][: min(length, 64)]
            extras = [{}, {}, {"temperature": 1, "top_p": 0.9, "seed": 1}, {"prompt_logprobs": 2}]
            params = greedy(chance.randint(1, 16), **chance.choice(extras))
            core.add_request(str(sent), {"prompt_token_ids": prompt}, params)
            sent += 1
        if step == 20:
            core.reset_prefix_cache(reset_running_requests=True)
        if core.has_unfinished_requests():
            finished += sum(out.finished for out in core.step())
        if finished == count:
            assert counter(llm, "num_preemptions") > 0
            assert counter(llm, "prefix_cache_hits") > 0
            return
    raise AssertionError("the requests did not finish")


def count_tokens(owner, method, argument, totals):
    original = getattr(owner, method)

    def counting(*args):
        totals.append(len(args[argument].token_ids))
        return original(*args)

    setattr(owner, method, counting)


def build(name):
    if name != "eagle3":
        return tiny_model(name), {}
    eagle3 = drafters.tiny_eagle3()
    return eagle3.folder, {
        "speculative_config": {"num_speculative_tokens": 2, **eagle3.speculation}
    }


@pytest.mark.parametrize(
    ("name", "requests"),
    [
        pytest.param("eagle3", 200, marks=pytest.mark.exhaustive),
        pytest.param("qwen3.5", 200, marks=pytest.mark.exhaustive),
        ("qwen3.5", 60),
    ],
)
def test_no_op_is_new_in_a_mixed_workload_and_little_is_padding(
    lazy, watch, capsys, name, requests
):
    model, settings = build(name)
    limits = {"max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 8}
    options = {"adaptive_drafting": False}
    with small_engine(model, additional_config=options, **limits, **settings) as llm:
        runner, real = runner_of(llm), []
        count_tokens(runner, "run_model", 1, real)
        if runner.speculator:
            count_tokens(runner.speculator.proposer._network, "run", 0, real)
        warmed, watch.embedded_tokens = set(watch.seen), 0
        with watch:
            mixed_workload(llm, requests)
            assert watch.seen - warmed == set()
            waste = 1 - sum(real) / watch.embedded_tokens
            # The watch would have noticed: even a slice counts.
            runner.cache.tensors[0][:3]
            assert len(watch.seen - warmed) == 1
    with capsys.disabled():
        print(f"\n{name}: {len(warmed)} distinct ops, {sum(real)} tokens, {waste:.1%} padding")
    assert 0 < waste < 0.25


# Layers of a class share graphs, but the first has its own, since it gets no residual.
# An attention layer has three shapes: a prefill without context, one with it, and a decode. To a
# recurrent layer, the two prefills are alike.
@pytest.mark.parametrize(("name", "graphs"), [("eagle3", 3 + 3 + 3), ("qwen3.5", 2 + 2 + 3)])
def test_decoder_layers_compile_whole_and_only_in_warm_up(calls, name, graphs):
    model, settings = build(name)
    counters.clear()
    options = {"bucket_growth": 1000, "adaptive_drafting": False}
    limits = {"max_model_len": 64, "max_num_batched_tokens": 16, "max_num_seqs": 2}
    with (
        recording_graphs() as recorded,
        small_engine(model, additional_config=options, **limits, **settings) as llm,
    ):
        assert calls["compile"] == graphs
        assert_caches_stay_in_place(llm, recorded)
        with torch.compiler.set_stance("fail_on_recompile"):
            outputs = generate_staggered(llm, [PROMPTS[0][:40], PROMPTS[1], PROMPTS[4]], greedy(6))
    assert not counters["graph_break"]
    assert calls["mark_step"] == 0
    assert_matches_transformers(model, outputs)

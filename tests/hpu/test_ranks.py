"""Several ranks, each in a process with a stand-in of its own."""

import pytest

from tests.support import drafters
from tests.support.engine import generate, greedy
from tests.support.ranks import acceptance, on_ranks, ranks
from tests.support.scenarios import PROMPTS, press, small_engine, speculating_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

ONE_BUCKET = {"bucket_growth": 1000}


def record_drafts(runner):
    """Only the last stage has a drafter."""
    runner.records = []
    if runner.speculator:
        propose = runner.speculator.proposer.propose

        def recording(forward, *others):
            drafts = propose(forward, *others)
            known = [list(work.request.token_ids) for work in forward.batch]
            runner.records += [pair for pair in zip(known, drafts, strict=True) if pair[1]]
            return drafts

        runner.speculator.proposer.propose = recording


def test_a_gated_delta_hybrid_with_mtp_and_prefix_caching_on_two_stages(lazy):
    checkpoint, layout = drafters.tiny_qwen_mtp(), ranks(pipeline=2)
    options = {"bucket_growth": 8}
    with speculating_engine(
        checkpoint.folder, checkpoint.speculation, options=options, **layout
    ) as llm:
        on_ranks(llm, record_drafts)
        outputs = press(llm, greedy(14))  # which requires hits in the prefix cache
        drafted, accepted = acceptance(llm)
        first, last = on_ranks(llm, lambda runner: runner.records)
    assert_matches_transformers(checkpoint.folder, outputs)
    assert drafted > accepted  # so recurrent states were rolled back
    assert last
    assert not first
    for known, drafts in last[::20]:
        for index, token in enumerate(drafts):
            logits = checkpoint.next_logits(known, drafts[:index])
            assert logits.max() - logits[token] < 1e-3, (len(known), index)


def record_collectives(runner):
    """Lists each collective with the number of calls to mark_step since the one before."""
    import torch.distributed as distributed
    from habana_frameworks import calls

    runner.collectives = []

    def recording(name):
        original = getattr(distributed, name)

        def collective(*arguments, **named):
            runner.collectives.append((name, calls.pop("mark_step", 0)))
            return original(*arguments, **named)

        return collective

    for name in ("all_reduce", "all_gather_into_tensor"):
        setattr(distributed, name, recording(name))
    runner.layers.after_each = lambda: None
    calls.clear()


@pytest.mark.exhaustive
def test_lazy_mode_submits_its_work_before_each_collective(lazy):
    model = tiny_model("qwen3-moe")
    with small_engine(model, additional_config=ONE_BUCKET, **ranks(2)) as llm:
        on_ranks(llm, record_collectives)
        outputs = generate(llm, PROMPTS[1:3], greedy(4))
        for seen in on_ranks(llm, lambda runner: runner.collectives):
            assert {name for name, _ in seen} == {"all_reduce", "all_gather_into_tensor"}
            assert min(steps for _, steps in seen) > 0
    assert_matches_transformers(model, outputs)


@pytest.mark.exhaustive
def test_two_ranks_compile_their_layers():
    model = tiny_model("qwen3-moe")
    with small_engine(model, additional_config=ONE_BUCKET, **ranks(2)) as llm:
        assert_matches_transformers(model, generate(llm, PROMPTS[1:3], greedy(4)))

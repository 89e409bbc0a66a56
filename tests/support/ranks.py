"""Looks inside every rank of an engine, and holds several ranks to what one gives."""

from tests.support.engine import assert_same, counter, generate, greedy
from tests.support.scenarios import PROMPTS, press, small_engine, speculating_engine


def ranks(tensor=1, pipeline=1):
    return {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}


def on_ranks(llm, function, *arguments):
    """What `function(runner, *arguments)` returns in each rank's process."""
    return llm.collective_rpc(lambda worker: function(worker.model_runner, *arguments))


def use_proposer(runner, proposer):
    if runner.speculator:
        runner.speculator.proposer = proposer


def acceptance(llm):
    return [counter(llm, f"spec_decode_num_{kind}_tokens") for kind in ("draft", "accepted")]


def _record_drafts(runner):
    runner.drafted = []
    if runner.speculator:
        draft = runner.speculator.draft

        def recording(*arguments):
            drafts = draft(*arguments)
            runner.drafted += drafts.values()
            return drafts

        runner.speculator.draft = recording


def _exercise(model, speculation, **settings):
    """One request's drafts and their acceptance, and then the outputs of many under pressure."""
    start = (
        speculating_engine(model, speculation, **settings)
        if speculation
        else small_engine(model, **settings)
    )
    with start as llm:
        on_ranks(llm, _record_drafts)
        scored = generate(llm, PROMPTS[1:2], greedy(24, prompt_logprobs=0))
        drafts, accepted = on_ranks(llm, lambda runner: runner.drafted[:])[-1], acceptance(llm)
        return drafts, accepted, [*scored, *press(llm, greedy(16))]


def assert_ranks_equal_one(model, layout, speculation=None, draft_ranks=None):
    """Returns how many of the lone request's drafts were accepted."""
    drafts, accepted, outputs = _exercise(model, speculation)
    if draft_ranks:
        speculation = {**speculation, "draft_tensor_parallel_size": draft_ranks}
    their_drafts, their_accepted, their_outputs = _exercise(model, speculation, **layout)
    assert_same(their_outputs, outputs)
    scores = (out[0].prompt_logprobs[1:] for out in (outputs, their_outputs))
    for one, other in zip(*scores, strict=True):
        assert all(abs(score.logprob - other[token].logprob) < 1e-3 for token, score in one.items())
    assert (their_drafts, their_accepted) == (drafts, accepted), (their_drafts, drafts)
    assert (accepted[0] > 0) == bool(speculation)
    return accepted[1]

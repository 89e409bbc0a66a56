"""Runs that put a model through everything that the scheduler can do to it."""

from contextlib import contextmanager

from tests.support.engine import (
    counter,
    engine,
    generate,
    generate_staggered,
    greedy,
    runner_of,
    scheduler_of,
)
from tests.support.replay import checking_replays
from tests.support.truth import random_prompts

PROMPTS = random_prompts(150, 5, 77, 33, 1, 100)


@contextmanager
def small_engine(model, **settings):
    """With blocks and steps so small that short prompts cross many of both.

    Each replayed pass is also run by the model, and must give the same bits.
    """
    defaults = {"block_size": 16, "max_model_len": 256, "max_num_batched_tokens": 56}
    settings = {"skip_tokenizer_init": True, **defaults, **settings}
    with checking_replays(), engine(model, **settings) as llm:
        yield llm


def speculating_engine(model, speculation, adaptive=False, options=None, **settings):
    return small_engine(
        model,
        speculative_config={"num_speculative_tokens": 3, **speculation},
        additional_config={"adaptive_drafting": adaptive, **(options or {})},
        **settings,
    )


def run_under_pressure(model, device):
    with small_engine(model) as llm:
        assert runner_of(llm).device.name == device
        return press(llm, greedy(24, logprobs=3))


def press(llm, params):
    """Staggered prompts, the same again from the prefix cache, and again under preemption."""
    outputs = generate_staggered(llm, PROMPTS, params)
    again = generate(llm, PROMPTS, params)
    assert again[0].num_cached_tokens >= 64

    core, preempted = llm.llm_engine, []
    assert llm.reset_prefix_cache()
    for index, prompt in enumerate(PROMPTS):
        core.add_request(f"again-{index}", {"prompt_token_ids": prompt}, params)
    for step in range(2000):
        if step in (2, 12):  # in the middle of a prompt, and then of several answers
            core.reset_prefix_cache(reset_running_requests=True)
        preempted += [out for out in core.step() if out.finished]
        if not core.has_unfinished_requests():
            break
    assert counter(llm, "num_preemptions") >= 2
    assert scheduler_of(llm).kv_cache_manager.usage == 0
    return [*outputs, *again, *sorted(preempted, key=lambda out: out.request_id)]


def record_drafts(llm, pauses=()):
    """A list that fills with (known tokens, drafts). No drafts at output lengths in `pauses`."""
    proposer, records = runner_of(llm).speculator.proposer, []
    propose = proposer.propose

    def recording(forward, result, counts):
        requests = [work.request for work in forward.batch]
        counts = [
            n * (one.output_len not in pauses) for one, n in zip(requests, counts, strict=True)
        ]
        drafts = propose(forward, result, counts)
        records.extend((list(r.token_ids), d) for r, d in zip(requests, drafts, strict=True) if d)
        return drafts

    proposer.propose = recording
    return records


def draft_staggered(model, speculation, prompts):
    """The outputs, every draft, and the phases of the drafter's own passes."""
    with speculating_engine(model, speculation) as llm:
        drafter, records, phases = runner_of(llm).drafter, record_drafts(llm), set()
        run = drafter.run
        drafter.run = lambda plan, *rest: phases.update(plan.phases) or run(plan, *rest)
        return generate_staggered(llm, prompts), records, phases

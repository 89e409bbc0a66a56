"""Decode steps that are replayed from `NPUGraph`s. The pretend CANN keeps only their addresses."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from backend_plugin.devices.npu import replayer
from tests.npu.models import chip_model
from tests.npu.pretend_cann import runtime
from tests.npu.serving import tiny_engine
from tests.support.engine import generate, generate_staggered, greedy, runner_of
from tests.support.truth import assert_matches_transformers, random_prompts

PROMPTS = random_prompts(9, 5, 30, 2, 7, 3)


def count_python_passes(llm):
    passes = []
    runner_of(llm).model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    return passes


def test_a_replay_runs_none_of_the_models_python_at_any_padding():
    model = chip_model("qwen3-next")
    with tiny_engine(model, dtype="float32") as (llm, _):
        outputs = generate_staggered(llm, PROMPTS, greedy(16))
        passes = count_python_passes(llm)
        for count in (3, 6):
            outputs += generate(llm, PROMPTS[:count], greedy(8))
    assert len(passes) == 2  # the two prefills
    assert_matches_transformers(model, outputs)


@pytest.mark.parametrize(
    "fault", [lambda x: x.sum().item(), lambda x: torch.ones(1).to(x.device)], ids=["read", "copy"]
)
def test_a_model_that_waits_for_the_chip_runs_without_graphs(fault, plugin_warnings):
    model = chip_model("qwen3")
    with tiny_engine(model) as (llm, _):
        layer = runner_of(llm).model.model.layers[1].mlp
        layer.register_forward_hook(lambda _, inputs, out: (fault(out), out)[1])
        outputs = generate(llm, PROMPTS[:3], greedy(8))
        assert not runner_of(llm).calls.replayer.replays
    assert_matches_transformers(model, outputs, tolerance=0.02)
    assert sum("A capture failed" in text for text in plugin_warnings) == 1


def test_another_thread_may_pass_a_fence_while_a_pass_is_captured():
    """With several ranks, vLLM waits for the previous step's tokens on a thread of its own."""
    model, waits = chip_model("qwen3"), []
    with tiny_engine(model) as (llm, _), ThreadPoolExecutor(1) as thread:
        device = runner_of(llm).device
        earlier = device.fence()

        def interrupt(*_):
            if runtime.is_capturing():
                waits.extend([thread.submit(earlier), thread.submit(lambda: device.fence()())])
                wait(waits, timeout=0.2)

        runner_of(llm).model.model.norm.register_forward_hook(interrupt)
        outputs = generate(llm, PROMPTS[:3], greedy(8))
        assert runner_of(llm).calls.replayer.replays
    assert {done.exception() for done in waits} == {None}
    assert_matches_transformers(model, outputs, tolerance=0.02)


def test_graphs_stop_at_their_limit(monkeypatch):
    monkeypatch.setattr(replayer, "_MOST_GRAPHS", 7)  # a pass of two layers takes three
    model = chip_model("qwen3")
    with tiny_engine(model) as (llm, _):
        outputs = generate_staggered(llm, PROMPTS, greedy(16))
        assert len(runner_of(llm).calls.replayer.replays) == 2
    assert_matches_transformers(model, outputs, tolerance=0.02)


def test_enforce_eager_turns_them_off():
    with tiny_engine(chip_model("qwen3"), enforce_eager=True) as (llm, _):
        assert runner_of(llm).calls.replayer is None


def test_their_pool_fits_in_what_start_up_kept_free_for_it():
    model, prompts, reserves = chip_model("qwen3-next"), random_prompts(*[3] * 12), []
    for eager in (True, False):
        with tiny_engine(model, enforce_eager=eager, max_num_seqs=12) as (llm, _):
            reserves.append(runner_of(llm).device.step_bytes)
            generate_staggered(llm, prompts, greedy(30, logprobs=None))
            pool = getattr(runner_of(llm).calls.replayer, "_pool", None)
            segments = [x for x in torch.npu.memory_snapshot() if x["segment_pool_id"] == pool]
    assert 0 < sum(segment["total_size"] for segment in segments) <= reserves[1] - reserves[0]

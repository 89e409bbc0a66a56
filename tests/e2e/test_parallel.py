"""Several ranks under the multiprocess executor give what one rank gives."""

import os

import pytest
import torch

from backend_plugin.core.errors import PluginError
from backend_plugin.core.memory import Memory
from backend_plugin.system.machine import Machine
from tests.support import drafters
from tests.support.cgroups import MIB
from tests.support.engine import (
    assert_same,
    engine,
    generate,
    generate_staggered,
    greedy,
    scheduler_of,
)
from tests.support.patches import forced
from tests.support.ranks import acceptance, assert_ranks_equal_one, on_ranks, ranks, use_proposer
from tests.support.scenarios import PROMPTS, press, small_engine, speculating_engine
from tests.support.scripted import NGRAM, Scripted, sampled
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers
from tests.support.vision import QWEN_IMAGE, disc, tiny_qwen_vl


@pytest.mark.version_sensitive
def test_earlier_stages_hear_of_tokens_rejections_and_rollbacks():
    """The first stage has only recurrent layers, and so nothing to size its blocks by."""
    model, runs = tiny_model("qwen3.5"), []
    with small_engine(model) as llm:
        plain = generate(llm, PROMPTS, sampled())
    for layout in (ranks(), ranks(pipeline=2)):
        with speculating_engine(model, NGRAM, **layout) as llm:
            on_ranks(llm, use_proposer, Scripted(plain))
            assert_same(generate(llm, PROMPTS[:1], sampled()), plain[:1])
            runs.append(acceptance(llm))
            assert_same(press(llm, sampled()), plain * 3)
    assert runs[1] == runs[0]
    assert runs[0][0] > runs[0][1] > 10


def replayed_exchanges(runner):
    programs = runner.calls.replayer.programs.values()
    return [sum("all_reduce" in str(call.op) for call in one.recording.calls) for one in programs]


@pytest.mark.version_sensitive
def test_ranks_on_one_machine_replay_their_sums():
    with small_engine(tiny_model("qwen3-moe"), **ranks(2)) as llm:
        outputs = press(llm, greedy(16))
        counts = on_ranks(llm, replayed_exchanges)
    assert_matches_transformers(tiny_model("qwen3-moe"), outputs)
    # The embedding's sum, and two for each layer.
    assert set(counts[0]) == set(counts[1]) == {5}


def groups_that_a_drafter_sees(runner):
    from vllm.distributed import get_dp_group, get_pp_group, get_tp_group

    from backend_plugin.host.parallel.process_groups import (
        as_whole_model,
        lone_group,
        start_lone_groups,
    )
    from tests.support.patches import forced

    start_lone_groups()
    lone = lone_group()
    with as_whole_model(lone):
        inside = get_tp_group().ranks, get_pp_group().ranks
    with forced("drafter_process_groups", False), as_whole_model(lone):
        unpatched = get_pp_group().ranks
    members = torch.distributed.get_process_group_ranks(lone.cpu_group)
    return lone is get_dp_group(), members, inside, unpatched, get_pp_group().ranks


def test_each_rank_has_a_group_of_its_own_that_is_not_the_data_parallel_one():
    with small_engine(tiny_model("llama"), **ranks(pipeline=2)) as llm:
        seen = on_ranks(llm, groups_that_a_drafter_sees)
    assert seen == [(False, [rank], ([rank], [rank]), [0, 1], [0, 1]) for rank in (0, 1)]


@pytest.fixture
def close_queues():
    """Call it with an engine that will stop with a step in flight.

    That step keeps the executor's queues in a reference cycle. If the garbage collector came to
    close one, ZeroMQ would wait for its socket for ever, in whichever test ran next.
    """
    queues = []

    def remember(llm):
        executor = llm.llm_engine.model_executor
        queues.extend([executor.rpc_broadcast_mq, *executor.response_mqs])

    yield remember
    for queue in queues:
        queue.local_socket.context.destroy(linger=0)


def test_drafts_in_a_pipeline_need_their_patch(close_queues):
    """The bad step is stopped here. It would give wrong tokens, or end a rank."""
    model = tiny_model("llama")
    with small_engine(model) as llm:
        plain = generate(llm, PROMPTS[:1], sampled())
    with speculating_engine(model, NGRAM, **ranks(pipeline=2)) as llm:
        on_ranks(llm, use_proposer, Scripted(plain))
        close_queues(llm)
        scheduler = scheduler_of(llm)
        schedule = scheduler.schedule

        def checked(*arguments, **named):
            step = schedule(*arguments, **named)
            for request_id, drafts in step.scheduled_spec_decode_tokens.items():
                assert step.num_scheduled_tokens[request_id] > len(drafts), "drafts without a token"
            return step

        scheduler.schedule = checked
        assert_same(generate(llm, PROMPTS[:1], sampled()), plain)
        assert acceptance(llm)[1] > 0
        with (
            forced("pipeline_drafts", False),
            pytest.raises(AssertionError, match="drafts without a token"),
        ):
            generate(llm, PROMPTS[:1], sampled())


def test_a_request_that_is_preempted_at_any_point_of_the_pipeline_goes_on():
    """The scheduler drops the output of the steps in flight, but the last stage has seen it."""
    model, params = tiny_model("gemma3"), greedy(12, prompt_logprobs=0, repetition_penalty=1.5)
    with small_engine(model) as llm:
        (plain,) = generate(llm, PROMPTS[2:3], params)
    with speculating_engine(model, NGRAM, **ranks(pipeline=2)) as llm:
        on_ranks(llm, use_proposer, Scripted([plain]))
        core, in_flight = llm.llm_engine, 0
        for moment in range(1, 8):
            core.add_request(str(moment), {"prompt_token_ids": PROMPTS[2]}, params)
            finished = []
            for step in range(200):
                if step == moment:
                    in_flight += any(one.num_in_flight_tokens for one in scheduler_of(llm).running)
                    core.reset_prefix_cache(reset_running_requests=True)
                if finished := [out for out in core.step() if out.finished]:
                    break
            assert_same(finished, [plain])
            assert len(finished[0].prompt_logprobs) == len(PROMPTS[2])
    assert in_flight >= 2


@pytest.mark.parametrize(
    ("checkpoint", "layout", "draft_ranks"),
    [
        pytest.param(drafters.tiny_qwen_mtp, ranks(2, 2), None, id="hybrid-experts-mtp"),
        pytest.param(
            drafters.tiny_deepseek_mtp,
            ranks(2, 2),
            1,
            id="latent-unsharded-mtp",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(drafters.tiny_eagle, ranks(2), 1, id="unsharded-eagle"),
    ],
)
def test_heads_draft_as_on_one_rank(checkpoint, layout, draft_ranks):
    assert_ranks_equal_one(checkpoint().folder, layout, checkpoint().speculation, draft_ranks)


def test_eagle3_reads_hidden_states_from_every_stage():
    eagle3 = drafters.tiny_eagle3()
    assert assert_ranks_equal_one(eagle3.folder, ranks(pipeline=3), eagle3.speculation) > 0


def test_a_draft_model_is_whole_on_the_last_stage(monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,1")
    model = tiny_model("llama")
    speculation = {"method": "draft_model", "model": model}
    assert assert_ranks_equal_one(model, ranks(2, 2), speculation, draft_ranks=1) > 10


def test_mamba2_with_experts():
    assert_ranks_equal_one(tiny_model("granite-hybrid"), ranks(2))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llama4", "longcat", "mimo-v2", "gemma4", "olmo-hybrid"])
def test_other_families_on_two_ranks(name):
    assert_ranks_equal_one(tiny_model(name), ranks(2))


def test_images_are_encoded_on_the_first_stage_and_positioned_on_all():
    images = {"image": [disc("red"), disc("blue", (64, 128))]}
    prompt = {"prompt": f"Compare {QWEN_IMAGE} with {QWEN_IMAGE}. They", "multi_modal_data": images}
    outputs = []
    for layout in (ranks(), ranks(2, 2)):
        with engine(tiny_qwen_vl(), max_num_batched_tokens=24, max_num_seqs=4, **layout) as llm:
            outputs.append(llm.generate([prompt], greedy(6), use_tqdm=False))
            encoded = on_ranks(llm, lambda runner: len(runner.media.encoded))
    assert_same(*outputs)
    assert encoded == [2, 2, 0, 0]


def _think_differently(runner):
    """As a rank on another kind of CPU might, only always."""
    from vllm.distributed import get_tensor_model_parallel_rank

    if get_tensor_model_parallel_rank():
        compute_logits = runner.compute_logits
        runner.compute_logits = lambda hidden: -compute_logits(hidden)
        runner.speculator._policy.choose = lambda requests, most: [0] * len(requests)


def test_ranks_follow_the_first_ones_tokens_and_draft_counts():
    model = tiny_model("llama")
    with small_engine(model) as llm:
        plain = generate(llm, PROMPTS, sampled())
    speculation = {"method": "draft_model", "model": model}
    with speculating_engine(model, speculation, adaptive=True, **ranks(2)) as llm:
        on_ranks(llm, _think_differently)
        assert_same(generate_staggered(llm, PROMPTS, sampled()), plain)
        assert acceptance(llm)[0] > 0


def _sums_of_rows(runner, rows):
    """The first row's sum over the ranks, and the largest error of any."""
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    parts = torch.randn(group.world_size, 4099, 33, generator=torch.Generator().manual_seed(0))
    total = group.all_reduce(parts[group.rank_in_group, -rows:])
    return total[-1].tolist(), (total - parts[:, -rows:].sum(0)).abs().max().item()


def test_with_more_ranks_than_kv_heads_the_batch_changes_no_bit():
    with small_engine(tiny_model("llama"), dtype="bfloat16", **ranks(4)) as llm:
        alone = [generate(llm, [prompt], greedy(6))[0] for prompt in PROMPTS[1:4]]
        assert llm.reset_prefix_cache()
        assert_same(generate_staggered(llm, PROMPTS[1:4], greedy(6)), alone, tolerance=0)
        sums = [one for rows in (1, 4099) for one in on_ranks(llm, _sums_of_rows, rows)]
    assert all(row == sums[0][0] and error < 1e-5 for row, error in sums)


def _resources(runner):
    from torch._dynamo.utils import counters

    return os.sched_getaffinity(0), torch.get_num_threads(), counters["frames"]["total"]


@pytest.fixture
def free_memory(monkeypatch):
    from backend_plugin.host.current import current_device

    def limit(size):
        monkeypatch.setattr(current_device(), "memory", lambda: Memory(1024 * MIB, size, 0))

    return limit


def test_ranks_divide_the_cores_and_the_memory(monkeypatch, free_memory):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    free_memory((64 + 2 * 64) * MIB)  # each rank sets 64 aside for what it makes on first use
    settings = {"max_model_len": 1024, "max_num_seqs": 256, "max_num_batched_tokens": 256}
    compiled_before = _resources(None)[2]
    with small_engine(tiny_model("llama"), **settings, **ranks(2)) as llm:
        masks, threads, compiled = zip(*on_ranks(llm, _resources), strict=True)
        cached = sum(on_ranks(llm, lambda runner: sum(x.nbytes for x in runner.cache.tensors)))
    assert 24 * MIB < cached < 32 * MIB  # half of what is free after activations, between them
    assert list(masks) == (Machine().divide_cpus(2) or [os.sched_getaffinity(0)] * 2)
    assert list(threads) == [Machine().default_threads(mask, 2) for mask in masks]
    assert compiled == (compiled_before,) * 2


def test_weights_that_fit_only_one_at_a_time_are_refused(free_memory, capfd):
    free_memory(400 * 2**10)
    with (
        pytest.raises(Exception, match="initialization failed"),
        small_engine(tiny_model("llama"), **ranks(2)),
    ):
        pass
    assert "weights need 0.5 MiB, but 0.4 MiB" in "".join(capfd.readouterr())


def _fail_once(runner):
    if runner.stage.is_first:
        runner.run_model = lambda *_: vars(runner).pop("run_model") and 1 / 0


def test_a_rank_that_fails_stops_the_engine_at_once(capfd, close_queues):
    """Otherwise the next stage would wait for minutes, or compute from another step's tensors."""
    with small_engine(tiny_model("llama"), **ranks(pipeline=2)) as llm:
        close_queues(llm)
        on_ranks(llm, _fail_once)
        with pytest.raises(Exception, match=r"(?i)cancelled|failed") as failure:
            generate(llm, PROMPTS[:1])
        assert not isinstance(failure.value, TimeoutError)
    assert "ZeroDivisionError" in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decode_context_parallel_size": 2, **ranks(4)}, "--decode-context-parallel-size above"),
        ({"distributed_executor_backend": "uni", **ranks(2)}, "uni. Use mp or ray"),
        ({"distributed_executor_backend": "external_launcher", **ranks(2)}, "Use mp or ray"),
    ],
)
def test_refused_layouts(settings, message):
    with pytest.raises(PluginError, match=message), small_engine(tiny_model("llama"), **settings):
        pass


def test_a_stage_without_layers_is_refused(capfd):
    with (
        pytest.raises(Exception, match="initialization failed"),
        small_engine(tiny_model("llama"), **ranks(pipeline=3)),
    ):
        pass
    assert "Use fewer stages" in "".join(capfd.readouterr())

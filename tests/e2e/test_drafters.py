"""A miswired drafter still gives the right text, so these check the drafts themselves."""

from types import SimpleNamespace

import pytest

from backend_plugin.core.errors import PluginError
from backend_plugin.core.plan import Phase
from tests.support import drafters
from tests.support.checkpoints import edited
from tests.support.engine import (
    assert_same,
    counter,
    generate,
    greedy,
    on_device,
    runner_of,
    scheduler_of,
)
from tests.support.scenarios import (
    PROMPTS,
    draft_staggered,
    press,
    record_drafts,
    small_engine,
    speculating_engine,
)
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

pytestmark = pytest.mark.version_sensitive

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
CHECKPOINTS = {
    "eagle3": drafters.tiny_eagle3,
    "eagle3-as-speculator": drafters.tiny_eagle3_as_speculator,
    "eagle": drafters.tiny_eagle,
    "qwen-mtp": drafters.tiny_qwen_mtp,
    "deepseek-mtp": drafters.tiny_deepseek_mtp,
    "step-mtp": drafters.tiny_step,
    "step-mtp-in-two-groups": lambda: drafters.tiny_step(mixed_modules=True),
    "draft-model": drafters.tiny_draft_model,
    "sparse-deepseek-mtp": lambda: drafters.tiny_deepseek_mtp("deepseek-v32"),
    "sparse-glm-mtp": lambda: drafters.tiny_deepseek_mtp("glm-dsa"),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * ("sparse" in x)) for x in CHECKPOINTS],
)
def test_drafts_equal_a_plain_rendering(name):
    checkpoint = CHECKPOINTS[name]()
    with speculating_engine(checkpoint.folder, checkpoint.speculation) as llm:
        records = record_drafts(llm, pauses=range(4, 16))
        outputs = press(llm, greedy(24))
        if name == "eagle3":
            assert counter(llm, "spec_decode_num_accepted_tokens") >= 6
    assert_matches_transformers(checkpoint.folder, outputs)
    assert_drafts_are_right(checkpoint, records[::7])
    assert max(len(drafts) for _, drafts in records) == 3


def test_memory_is_set_aside_for_a_drafters_logits():
    from backend_plugin.host.sizing.step_memory import activation_bytes

    checkpoint = drafters.tiny_eagle()
    with speculating_engine(checkpoint.folder, checkpoint.speculation) as llm:
        runner = runner_of(llm)
        alone, with_drafter = (
            activation_bytes(runner.config, runner.model, drafter, runner.device)
            for drafter in (None, runner.drafter.model)
        )
        logits = 128 * runner.config.model_config.get_vocab_size() * 4
    assert with_drafter - alone >= 3 * logits


def assert_drafts_are_right(checkpoint, records):
    assert records
    for known, drafts in records:
        for index, token in enumerate(drafts):
            logits = checkpoint.next_logits(known, drafts[:index])
            assert logits.max() - logits[token] < 1e-3, (len(known), index)


def drafts_for_a_long_prompt(checkpoint, **head_fields):
    head = edited(checkpoint.speculation["model"], **head_fields)
    speculation = {**checkpoint.speculation, "model": str(head)}
    with speculating_engine(checkpoint.folder, speculation) as llm:
        records = record_drafts(llm)
        generate(llm, PROMPTS[5:], greedy(8))
    return records


@pytest.mark.parametrize("name", ["eagle", "eagle3"])
def test_a_head_with_a_short_context_is_extended_to_the_targets(name):
    checkpoint = CHECKPOINTS[name]()
    records = drafts_for_a_long_prompt(checkpoint, max_position_embeddings=64)
    assert_drafts_are_right(checkpoint, records)


def test_a_head_borrows_an_embedding_whatever_the_target_calls_it():
    checkpoint = drafters.tiny_eagle3_for_gpt_oss()
    assert_drafts_are_right(checkpoint, drafts_for_a_long_prompt(checkpoint))


def test_nested_layer_ids_that_start_at_1_name_outputs():
    """This head reads the inputs of layers 2, 3 and 4."""
    checkpoint = drafters.tiny_eagle3_for_gpt_oss()
    fields = {LAYER_IDS: None, "eagle_config": {LAYER_IDS: [1, 2, 3]}}
    assert_drafts_are_right(checkpoint, drafts_for_a_long_prompt(checkpoint, **fields))


@pytest.mark.parametrize(
    ("fields", "layers"),
    [
        ({"eagle_config": {LAYER_IDS: [1, 17, 32]}}, (2, 18, 33)),
        ({"eagle_config": {LAYER_IDS: [2, 18, 33]}}, (2, 18, 33)),
        ({"eagle_config": {LAYER_IDS: [24, 30, 36]}}, (24, 30, 36)),
        ({"eagle_config": {LAYER_IDS: [1, 18, 36]}}, (1, 18, 36)),
        ({"eagle_config": {"layer_ids": [1, 17, 32]}}, (1, 17, 32)),
        ({LAYER_IDS: [1, 17, 32]}, (1, 17, 32)),
        ({"target_layer_ids": [3, 17, 35]}, (4, 18, 36)),
        ({}, ()),
    ],
)
def test_each_trainers_layer_ids_become_inputs(fields, layers):
    from backend_plugin.host.model.draft_heads import tapped_layers

    assert tapped_layers(SimpleNamespace(**fields), 36) == layers


def test_a_layer_id_beyond_the_target_is_refused():
    with pytest.raises(PluginError, match=r"layer_ids is \[1, 2, 9\], but the target has 4 layers"):
        drafts_for_a_long_prompt(drafters.tiny_eagle3(), **{LAYER_IDS: [1, 2, 9]})


def test_a_drafter_in_two_cache_groups_with_the_hybrid_manager_on_and_off():
    step, outputs, groups = drafters.tiny_step(mixed_modules=True), [], []
    for off in (False, True):
        with speculating_engine(
            step.folder, step.speculation, disable_hybrid_kv_cache_manager=off
        ) as llm:
            runner = runner_of(llm)
            groups.append(len(runner.cache.groups_of(runner.drafter.layer_names)))
            outputs.append(generate(llm, PROMPTS))
    assert groups[0] >= 2
    assert groups[1] == 1
    assert_same(*outputs)


def test_a_request_past_the_drafters_limit_just_stops_drafting():
    model = tiny_model("llama")
    prompts = [PROMPTS[5], PROMPTS[5][:10]]
    with speculating_engine(
        model, {"method": "draft_model", "model": model, "max_model_len": 64}
    ) as llm:
        assert llm.llm_engine.model_config.max_model_len == 256
        records = record_drafts(llm)
        outputs = generate(llm, prompts, greedy(70))
        # The target drafts for itself, so every draft is right.
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert accepted == counter(llm, "spec_decode_num_draft_tokens") >= 39
    assert max(len(known) + len(drafts) for known, drafts in records) <= 65
    assert_matches_transformers(model, outputs)


def test_prefix_hits_on_a_hybrid_survive_its_drafter():
    qwen, hits = drafters.tiny_qwen_mtp(), []
    for start in (small_engine(qwen.folder), speculating_engine(qwen.folder, qwen.speculation)):
        with start as llm:
            block_size = llm.llm_engine.vllm_config.cache_config.block_size
            hits.append([generate(llm, PROMPTS[:1])[0].num_cached_tokens for _ in range(2)][1])
    assert hits[0] > 2 * block_size
    assert hits[1] >= hits[0] - block_size


@pytest.mark.parametrize(
    ("speculation", "message"),
    [
        ({"method": "ngram_gpu"}, "methods that work are: eagle3, eagle, mtp, draft_model, ngram"),
        ({"method": "ngram", "rejection_sample_method": "block"}, "rejection_sample_method"),
    ],
)
def test_other_methods_and_settings_are_refused(speculation, message):
    speculation = {"prompt_lookup_max": 3, **speculation}
    with (
        pytest.raises(PluginError, match=message),
        speculating_engine(tiny_model("llama"), speculation),
    ):
        pass


def test_on_the_reference_device_ever_longer_prompts_meet_decodes():
    """There the masks are in memory, for the target's steps and for the drafter's own."""
    eagle3 = drafters.tiny_eagle3()
    prompts = sorted(PROMPTS, key=len)
    run = (draft_staggered, eagle3.folder, eagle3.speculation, prompts)
    (outputs, drafts, phases), (_, native_drafts, _) = (
        on_device(d, *run) for d in ("reference", "cpu")
    )
    assert_matches_transformers(eagle3.folder, outputs)
    assert drafts == native_drafts
    assert phases == {Phase.PREFILL, Phase.CHUNK, Phase.DECODE}


def test_by_default_a_good_drafter_drafts():
    model = tiny_model("llama")
    with speculating_engine(model, {"method": "draft_model", "model": model}, adaptive=True) as llm:
        assert_matches_transformers(model, generate(llm, PROMPTS[1:2], greedy(30)))
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0


def test_an_idle_drafter_waits_and_writes_only_to_blocks_that_it_still_holds():
    step, passes, strays = drafters.tiny_step(), [], []
    with speculating_engine(step.folder, step.speculation, block_size=64) as llm:
        record_drafts(llm, pauses=range(1000))
        drafter, scheduler = runner_of(llm).drafter, scheduler_of(llm)
        run = drafter.run

        def checked(plan, *rest):
            held = scheduler.kv_cache_manager.get_block_ids(scheduler.running[0].request_id)
            for index, group in plan.groups.items():
                strays.extend(set((group.slots // group.block_size).tolist()) - set(held[index]))
            passes.append(plan)
            return run(plan, *rest)

        drafter.run = checked
        generate(llm, [PROMPTS[0][:60]], greedy(150))
    assert strays == []
    assert 0 < len(passes) < 50  # of 450, if its three modules ran at every step

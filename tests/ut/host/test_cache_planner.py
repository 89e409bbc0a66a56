"""Draft tags, through vLLM's real planner and prefix cache, on one and two pipeline stages."""

import pickle
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.v1.engine import core

from backend_plugin.compat.patching import patch_is_active
from backend_plugin.core.errors import PluginError
from backend_plugin.host.cache.planner import HAS_LAYER_CONFIGS, describe_layers
from tests.support import drafters
from tests.support.engine import generate, greedy, runner_of
from tests.support.patches import forced
from tests.support.scenarios import PROMPTS, speculating_engine

PATCH = "kv_planner_draft_groups"
MODELS = {
    "uniform": drafters.tiny_eagle,
    "hybrid": drafters.tiny_qwen_mtp,
    "two-groups": lambda: drafters.tiny_step(mixed_modules=True),
}


@contextmanager
def planned(checkpoint, stages, **speculation):
    """An engine whose scheduler has the plan for that many stages. Its one worker runs them all."""
    plan, for_scheduler = core.get_kv_cache_configs, core.generate_scheduler_kv_cache_config
    seen = SimpleNamespace()

    def plan_in_stages(config, workers, memory, *rest):
        layers = pickle.loads(pickle.dumps(workers[0]))  # as they come from another process
        first = {
            name: layer for name, layer in layers.items() if name.startswith("model.layers.0.")
        }
        last = {name: layer for name, layer in layers.items() if name not in first}
        seen.stages = plan(
            config, [first, last] if stages == 2 else [layers], memory * stages, *rest
        )
        seen.whole = plan(config, workers, memory, *rest)
        return seen.whole

    def first_stages_view(_):
        return for_scheduler(seen.stages)

    with (
        mock.patch.object(core, "get_kv_cache_configs", plan_in_stages),
        mock.patch.object(core, "generate_scheduler_kv_cache_config", first_stages_view),
        speculating_engine(
            checkpoint.folder,
            {**checkpoint.speculation, **speculation},
            num_gpu_blocks_override=200,
        ) as seen.llm,
    ):
        yield seen


def flags(stage):
    return [group.is_eagle_group for group in stage.kv_cache_groups]


def check_plan(name, stages):
    with planned(MODELS[name](), stages) as seen:
        drafts = runner_of(seen.llm).drafter.layer_names
        expected = [not drafts.isdisjoint(g.layer_names) for g in seen.whole[0].kv_cache_groups]
        assert sum(expected) >= (2 if name == "two-groups" else 1)
        assert name != "hybrid" or not all(expected)
        if not HAS_LAYER_CONFIGS:
            assert [flags(stage) for stage in seen.stages] == [expected] * stages, "wrong flags"
        block_size = seen.llm.llm_engine.vllm_config.cache_config.block_size
        _, again = (generate(seen.llm, PROMPTS[:1], greedy(1))[0] for _ in range(2))
        assert again.num_cached_tokens >= (len(PROMPTS[0]) // block_size - 1) * block_size


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_groups_with_a_draft_layer_are_flagged_and_prefixes_hit(name, stages):
    check_plan(name, stages)


def test_the_gate_forced_the_wrong_way_fails():
    if patch_is_active(PATCH):
        with forced(PATCH, False), pytest.raises(AssertionError, match="wrong flags"):
            check_plan("hybrid", 2)
    else:
        with pytest.raises(PluginError, match="cannot be applied"), forced(PATCH, True):
            pass


def test_a_tag_changes_no_comparison():
    eagle = drafters.tiny_eagle()
    with speculating_engine(eagle.folder, eagle.speculation) as llm:
        *target, draft = describe_layers(llm.llm_engine.vllm_config).values()
    assert draft.is_draft
    assert not any(getattr(layer, "is_draft", False) for layer in target)
    assert all(layer == draft and hash(layer) == hash(draft) for layer in target)


if not HAS_LAYER_CONFIGS:  # later releases have neither flags nor block dropping

    def test_nothing_is_flagged_with_block_dropping_off():
        with planned(drafters.tiny_qwen_mtp(), 2, disable_eagle_block_drop=True) as seen:
            assert not any(flag for stage in seen.stages for flag in flags(stage))

    def test_a_drafter_without_a_cache_of_its_own_flags_nothing():
        with (
            mock.patch("backend_plugin.host.model.drafters.mark_draft_layers"),
            planned(drafters.tiny_qwen_mtp(), 1) as seen,
        ):
            assert not any(flags(seen.stages[0]))

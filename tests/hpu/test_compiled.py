"""Each family with its decoder layers compiled, as it runs by default."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.hpu.graphs import assert_caches_stay_in_place, recording_graphs, targets_in
from tests.support.engine import generate_staggered, greedy, runner_of
from tests.support.lightning import tiny_ling
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

MASK_OPS = {torch.ops.aten.lt.Scalar, torch.ops.aten.ge.Scalar}
THREE_SHAPES = {
    "additional_config": {"bucket_growth": 1000},
    "max_model_len": 64,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 2,
}


def costly(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "name",
    [
        "deepseek-v3",
        *map(costly, ["qwen3", "qwen3-moe", "gemma3", "qwen3-next"]),
        *map(costly, ["lfm2-moe", "ling", "gpt-oss"]),
    ],
)
def test_a_family_compiles_whole_and_copies_no_cache(name):
    model = tiny_ling() if name == "ling" else tiny_model(name)
    counters.clear()
    with recording_graphs() as graphs, small_engine(model, **THREE_SHAPES) as llm:
        assert not counters["graph_break"]
        assert_caches_stay_in_place(llm, graphs)
        for layer in runner_of(llm).cache._layers.values():
            parts = layer.kv_cache if isinstance(layer.kv_cache, tuple) else [layer.kv_cache]
            assert not any(part._is_view() for part in parts)
        with torch.compiler.set_stance("fail_on_recompile"):
            outputs = generate_staggered(llm, [PROMPTS[0][:40], PROMPTS[1], PROMPTS[4]], greedy(6))
    assert_matches_transformers(model, outputs)
    # The masks are inputs, so no graph compares positions to build one.
    assert not targets_in(graphs) & MASK_OPS
    # No part of a layer hides from the compiler in one of vLLM's opaque ops.
    assert not [op for op in targets_in(graphs) if getattr(op, "namespace", "") == "vllm"]


@pytest.mark.exhaustive
def test_mamba2_scans_outside_the_graph():
    """vLLM calls the scan through a custom op, which writes the states in place itself."""
    model = tiny_model("granite-hybrid")
    with recording_graphs() as graphs, small_engine(model, **THREE_SHAPES) as llm:
        scanning = [one for one in graphs if "mamba_mixer2" in str(one[0])]
        assert scanning
        assert_caches_stay_in_place(llm, [one for one in graphs if one not in scanning])
        assert_matches_transformers(model, generate_staggered(llm, PROMPTS[3:5], greedy(6)))


@pytest.mark.exhaustive
def test_layers_with_latents_and_experts_share_their_graphs():
    """Three shapes for the dense first layer, and three for all the others together."""
    model = tiny_model("deepseek-v3", num_hidden_layers=4)
    with recording_graphs() as graphs, small_engine(model, **THREE_SHAPES):
        assert len(graphs) == 3 + 3

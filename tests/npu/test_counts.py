"""The kernel launches and the host's waits in a decode step, which stand in for its time."""

import pytest
from vllm import SamplingParams

from tests.npu.models import chip_model
from tests.npu.pretend_cann import runtime
from tests.npu.serving import tiny_engine
from tests.support.tiny_models import tiny_config
from tests.support.truth import random_prompts

NAMES = ("qwen3", "qwen3-moe", "gemma3", "qwen3-next", "deepseek-v3")


def decode_step(llm, requests):
    """The counts of one step in which that many requests sample, after its graphs are captured."""
    core = llm.llm_engine
    rules = {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
    for index, prompt in enumerate(random_prompts(*[2] * requests)):
        params = SamplingParams(max_tokens=10, ignore_eos=True, **rules)
        core.add_request(f"{requests}-{index}", {"prompt_token_ids": prompt}, params)
    for _ in range(6):
        core.step()
    with runtime.counting() as counts:
        assert len(core.step()) == requests
    for _ in range(10):
        core.step()
    assert not core.has_unfinished_requests()
    return counts


def counts_at_two_depths(name, requests=(8, 24), **changes):
    """For each number of requests: the waits at both depths, and the launches of an added layer."""
    config, found = tiny_config(name), []
    settings = {
        "dtype": "bfloat16",
        "max_num_seqs": 24,
        "enforce_eager": changes.pop("eager", False),
    }
    for repeats in (1, 2):
        depth = {"num_hidden_layers": repeats * config.num_hidden_layers}
        if name in ("gemma3", "qwen3-next"):
            depth["layer_types"] = repeats * config.layer_types
        model = chip_model(name, **depth, **changes)
        with tiny_engine(model, num_gpu_blocks_override=112, **settings) as (llm, _):
            found.append([decode_step(llm, count) for count in requests])
    return [
        ([shallow.waits, deep.waits], (deep.launches - shallow.launches) / config.num_hidden_layers)
        for shallow, deep in zip(*found, strict=True)
    ]


@pytest.mark.parametrize("name", NAMES)
def test_a_step_waits_once_and_a_layer_takes_few_launches(name, capsys):
    few, many = counts_at_two_depths(name)
    with capsys.disabled():
        print(f"\n{name}: waits {few[0]}, {few[1]:g} launches a layer")
    assert few == many
    assert few[0] == [1, 1]
    assert 0 < few[1] <= 30


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_without_graphs_the_counts_do_not_grow_with_the_requests(name, capsys):
    few, many = counts_at_two_depths(name, eager=True)
    with capsys.disabled():
        print(f"\n{name}: waits {few[0]}, {few[1]:g} kernels a layer")
    assert few == many
    assert few[0] == [1, 1]


def test_a_layers_kernels_do_not_grow_with_its_experts():
    few, many = (
        counts_at_two_depths("qwen3-moe", [8], eager=True, num_experts=count) for count in (8, 128)
    )
    assert few == many
    assert few[0][1] <= 30


def test_without_async_scheduling_a_step_waits_twice():
    with tiny_engine(chip_model("qwen3"), async_scheduling=False) as (llm, _):
        assert decode_step(llm, 8).waits == 2


def test_nor_does_a_hybrid_wait_more_when_it_admits_a_request_or_opens_a_block():
    """Its new blocks are zeroed. The odd vocabulary leaves gaps between the rows of logits."""
    with tiny_engine(
        chip_model("qwen3-next", vocab_size=509),
        enforce_eager=True,
        hf_overrides={"head_dtype": "float32"},
    ) as (llm, _):
        core, size = llm.llm_engine, llm.llm_engine.vllm_config.cache_config.block_size
        params, waits = SamplingParams(max_tokens=8, ignore_eos=True, repetition_penalty=1.1), []
        for index, prompt in enumerate(random_prompts(size - 3, 4)):
            core.add_request(str(index), {"prompt_token_ids": prompt}, params)
        while core.has_unfinished_requests():
            with runtime.counting() as counts:
                core.step()
            waits.append(counts.waits)
    assert max(waits[1:]) == 1, waits

"""Nothing that the scheduler does may change a request's answer."""

import pytest
from vllm import SamplingParams

from backend_plugin.core.plan import Phase
from tests.support.engine import (
    assert_same,
    counter,
    engine,
    generate,
    generate_staggered,
    greedy,
    runner_of,
    scheduler_of,
)
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers, random_prompts

pytestmark = pytest.mark.version_sensitive

PROMPTS = random_prompts(100, 5, 61, 33, 1, 80)


def llama(**settings):
    return engine(tiny_model("llama"), skip_tokenizer_init=True, block_size=16, **settings)


def seeded():
    return SamplingParams(
        max_tokens=40, seed=7, top_p=0.9, presence_penalty=0.5, logprobs=1, ignore_eos=True
    )


@pytest.fixture(scope="module")
def alone():
    with llama(enable_prefix_caching=False) as llm:
        return {
            name: [generate(llm, [prompt], params)[0] for prompt in PROMPTS]
            for name, params in (("greedy", greedy(40)), ("seeded", seeded()))
        }


def test_staggered_prompts_under_a_32_token_budget(alone):
    with llama(max_num_batched_tokens=32) as llm:
        runner, steps = runner_of(llm), []
        run_model = runner.run_model
        runner.run_model = lambda batch, plan: (
            steps.append(set(plan.phases)),
            run_model(batch, plan),
        )[1]
        assert_same(generate_staggered(llm, PROMPTS, greedy(40)), alone["greedy"])
    assert any({Phase.DECODE, Phase.CHUNK} <= phases for phases in steps)
    assert any({Phase.DECODE, Phase.PREFILL} <= phases for phases in steps)


def test_prefix_hits(alone):
    with llama() as llm:
        generate(llm, [prompt[:50] + [7] * 20 for prompt in PROMPTS])
        outputs = generate(llm, PROMPTS, greedy(40))
    assert [out.num_cached_tokens for out in outputs] == [48, 0, 48, 32, 0, 48]
    assert_same(outputs, alone["greedy"])


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_preemption(alone, prefix_caching):
    small = {"num_gpu_blocks_override": 14, "max_model_len": 160, "max_num_batched_tokens": 48}
    with llama(enable_prefix_caching=prefix_caching, **small) as llm:
        assert_same(generate(llm, PROMPTS, greedy(40)), alone["greedy"])
        assert_same(generate(llm, PROMPTS, seeded()), alone["seeded"])
        scored = generate(llm, PROMPTS, greedy(40, prompt_logprobs=1))
        assert counter(llm, "num_preemptions") >= 3
    assert [len(out.prompt_logprobs) for out in scored] == list(map(len, PROMPTS))
    assert_matches_transformers(tiny_model("llama"), scored)


def test_aborts_leave_nothing_behind(alone):
    with llama(max_num_batched_tokens=32) as llm:
        core = llm.llm_engine
        for index, prompt in enumerate([PROMPTS[1], PROMPTS[0], PROMPTS[2]]):
            core.add_request(str(index), {"prompt_token_ids": prompt}, greedy(40))
        core.step()
        core.step()
        core.abort_request(["0", "1", "2"])  # decoding, half prefilled and waiting
        assert_same(generate(llm, PROMPTS, greedy(40)), alone["greedy"])
        core.step()
        assert len(runner_of(llm).requests) == 0
        assert scheduler_of(llm).kv_cache_manager.usage == 0


def test_each_block_is_claimed_once_and_before_it_is_written(monkeypatch):
    with llama() as llm:
        runner, claimed = runner_of(llm), []

        def claim(caches, blocks):
            # The warm-up has written to block 0, which no request gets.
            assert not any(cache[max(blocks.start, 1) :].any() for cache in caches)
            claimed.extend(range(blocks.start, blocks.stop))

        monkeypatch.setattr(runner.device, "claim_blocks", claim)
        generate_staggered(llm, PROMPTS)
        written = runner.cache.tensors[0].flatten(1).any(1).nonzero()
    assert claimed == list(range(written.max() + 1))

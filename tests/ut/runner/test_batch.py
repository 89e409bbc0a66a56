from backend_plugin.core.plan import GroupLayout, Phase
from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.settings import SamplingSettings


def request(tokens, prompt_len, computed, blocks=([1],)):
    return Request("id", list(tokens), prompt_len, SamplingSettings(), list(blocks), computed)


def test_a_mixed_step_over_two_cache_groups():
    batch = [
        Work(request(range(10, 15), 5, 0, ([3], [8, 9])), 3),
        Work(request(range(20, 26), 4, 5, ([5, 2], [0, 0, 4, 6])), 2, drafts=[99]),
    ]
    plan = plan_step(batch, {0: GroupLayout(4), 1: GroupLayout(2)})
    assert plan.token_ids.tolist() == [10, 11, 12, 25, 99]
    assert plan.positions.tolist() == [0, 1, 2, 5, 6]
    assert plan.query_starts.tolist() == [0, 3, 5]
    assert plan.seq_lens.tolist() == [3, 7]
    assert plan.groups[0].block_table.tolist() == [[3, 0], [5, 2]]
    assert plan.groups[0].slots.tolist() == [12, 13, 14, 9, 10]
    assert plan.groups[1].slots.tolist() == [16, 17, 18, 9, 12]
    assert plan.phases == (Phase.PREFILL, Phase.VERIFY)


def test_one_token_is_not_always_a_decode():
    assert Work(request([1], 1, 0), 1).phase is Phase.PREFILL
    assert Work(request([1, 2], 2, 1), 1).phase is Phase.CHUNK
    assert Work(request([1, 2], 1, 1), 1).phase is Phase.DECODE
    resumed = Work(request([1, 2, 3], 1, 1), 1)
    assert (resumed.phase, resumed.samples) == (Phase.CHUNK, False)


def test_work_still_describes_its_step_after_sampling():
    work = Work(request([1, 2], 1, 1), 1)
    work.request.token_ids.append(3)
    assert (work.phase, work.samples, work.token_ids) == (Phase.DECODE, True, [2])

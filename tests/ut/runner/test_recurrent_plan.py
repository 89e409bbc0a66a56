from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.core.plan import NO_SLOT, GroupLayout
from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.recurrent import plan_states, remember_states
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.settings import SamplingSettings

BLOCK, DRAFTS = 4, 3


@settings(max_examples=200)
@given(
    prompt=st.integers(1, 9),
    steps=st.lists(st.tuples(st.integers(0, DRAFTS), st.integers(0, DRAFTS)), max_size=10),
)
def test_each_step_reads_the_right_state_and_full_blocks_keep_theirs(prompt, steps):
    """A state is modelled as the tokens that it has seen."""
    request = Request("id", list(range(prompt)), prompt, SamplingSettings(), [[]])
    blocks, memory = request.block_ids[0], {}
    for drafted, right in [(0, 0), *steps]:
        known, right = len(request.token_ids), min(right, drafted)
        drafts = [*range(known, known + right), *[-7] * (drafted - right)]
        work = Work(request, known - request.computed + drafted, drafts)
        needed = -(-work.end // BLOCK) + DRAFTS
        blocks += range(len(blocks) + 1, needed + 1)

        step = plan_step([work], {0: GroupLayout(BLOCK, recurrent=True)})
        plan = step.groups[0]
        state = [] if plan.read_slots[0] == NO_SLOT else memory[plan.read_slots[0]]
        assert state == list(range(request.computed))
        for token, slot in zip(work.token_ids, plan.write_slots, strict=True):
            memory[slot] = state = [*state, token]

        remember_states([work], step)
        request.computed = known + right
        request.token_ids += range(known, known + right + 1)
        for end in range(-(-prompt // BLOCK) * BLOCK, request.computed + 1, BLOCK):
            assert memory[blocks[end // BLOCK - 1]] == list(range(end))


def test_placeholder_drafts_keep_a_write_out_of_the_null_block():
    request = Request("id", [1] * 4, 4, SamplingSettings(), [[0, 5, 6, 7, 8]], computed=3)
    assert plan_states([Work(request, 1, placeholders=3)], 0, BLOCK).write_slots.tolist() == [5]

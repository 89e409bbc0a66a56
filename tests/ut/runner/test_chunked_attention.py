from backend_plugin.core.plan import GroupLayout, Phase
from backend_plugin.runner.batch import Span, plan_spans
from backend_plugin.runner.chunked_attention import split_into_chunks


def test_each_chunk_becomes_a_request_with_only_its_own_blocks():
    spans = [
        Span([0] * 8, 3, Phase.CHUNK, [[11, 12, 13, 14, 15, 16]]),
        Span([0], 4, Phase.DECODE, [[21, 22, 23]]),
        Span([0] * 2, 7, Phase.VERIFY, [[31, 32, 33, 34, 35]]),
    ]
    step = plan_spans(spans, {0: GroupLayout(block_size=2)})
    split, group = split_into_chunks(step, step.groups[0], chunk_size=4)
    assert split.query_starts.tolist() == [0, 1, 5, 8, 9, 10, 11]
    assert split.seq_lens.tolist() == [4, 4, 3, 1, 4, 1]
    assert split.positions.tolist() == [3, 0, 1, 2, 3, 0, 1, 2, 0, 3, 0]
    assert group.block_table.tolist() == [[11, 12], [13, 14], [15, 16], [23, 0], [33, 34], [35, 0]]
    assert group.slots.tolist() == step.groups[0].slots.tolist()
    assert split.phases == (Phase.CHUNK, *[Phase.PREFILL] * 2, Phase.DECODE, *[Phase.VERIFY] * 2)

"""Attention steps that run on the reference's cache or on a pair of tensors, on any device."""

import torch

from backend_plugin.core.plan import GroupLayout, Phase
from backend_plugin.devices.reference.ops import ReferenceOps
from backend_plugin.runner.batch import Span, plan_spans
from tests.support.attention import Sequences

REFERENCE = ReferenceOps(torch.device("cpu"))

# Each request's phase, cached tokens and new tokens.
STEPS = {
    "prefill": [(Phase.PREFILL, 0, 140), (Phase.PREFILL, 0, 1), (Phase.PREFILL, 0, 9)],
    "decode": [(Phase.DECODE, 127, 1), (Phase.DECODE, 128, 1), (Phase.DECODE, 400, 1)],
    "mixed": [(Phase.VERIFY, 254, 4), (Phase.PREFILL, 0, 30), (Phase.CHUNK, 300, 130)],
}


def sequences_for(requests, **shape):
    defaults = {"head_size": 128, "value_size": shape.get("head_size", 128), "block_size": 128}
    return Sequences([cached + new for _, cached, new in requests], **{**defaults, **shape})


def attend(
    ops,
    sequences,
    requests,
    options,
    paired=True,
    spoil=lambda cache: None,
    change=lambda step: step,
):
    """The step's output, after another step has cached the prefixes. Unused slots hold NaN."""
    cache = sequences.new_cache()
    if paired:
        parts = cache.transpose(1, 2).tensor_split([sequences.head_size], 3)
        cache = tuple(part.contiguous().to(ops.device) for part in parts)

    def write(pieces):
        spans = [
            Span([0] * count, start, phase, [sequences.block_ids[index]])
            for index, phase, start, count in pieces
        ]
        step = change(plan_spans(spans, {0: GroupLayout(sequences.block_size)}))
        plan = ops.plan_attention(step, step.groups[0])
        fused = [sequences.tensors[index][start:][:count] for index, _, start, count in pieces]
        query, key, value = sequences.split(torch.cat(fused).to(ops.device))
        ops.write_kv_cache(cache, key, value, plan)
        return query, plan

    if prefixes := [(i, Phase.PREFILL, 0, size) for i, (_, size, _) in enumerate(requests) if size]:
        write(prefixes)
    spoil(cache)
    query, plan = write([(index, *request) for index, request in enumerate(requests)])
    out = query.new_empty(*query.shape[:2], sequences.value_size)
    ops.paged_attention(out, query, cache, plan, options)
    return out.cpu()

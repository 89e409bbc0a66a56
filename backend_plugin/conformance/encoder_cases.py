"""Cases for attention without a cache or a causal mask."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from backend_plugin.conformance.case import Case, Results, against_reference
from backend_plugin.conformance.rig import Rig

_LENGTHS = (70, 1, 17, 130)


def encoder_cases() -> Iterator[Case]:
    cases = {
        "ragged, head 32": partial(_attend, 4, 32, 0),
        "ragged, head 64, grouped": partial(_attend, 2, 64, 0),
        "ragged, head 64, window of 9": partial(_attend, 4, 64, 9),
    }
    for name, compute in cases.items():
        yield against_reference("encoder_attention", name, compute)


def _attend(kv_heads: int, head_size: int, window: int, rig: Rig) -> Results:
    starts, tokens = np.cumsum([0, *_LENGTHS], dtype=np.int32), sum(_LENGTHS)
    fused = rig.random(tokens, 4 + 2 * kv_heads, head_size)
    query, key, value = fused.split([4, kv_heads, kv_heads], 1)
    out, plan = (
        query.new_full(query.shape, math.nan),
        rig.ops.plan_encoder_attention(starts, tokens),
    )
    rig.ops.encoder_attention(out, query, key, value, plan, 0.2, window)
    return {"the output": out}

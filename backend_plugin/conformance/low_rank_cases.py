"""The ops of LoRA adapters."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from backend_plugin.conformance.case import Case, Results, against_reference
from backend_plugin.conformance.rig import Rig
from backend_plugin.core.low_rank import NO_ADAPTER, Factors, LowRankShape

_MAX_RANK = 16


def low_rank_cases() -> Iterator[Case]:
    mixed = [2, 0, NO_ADAPTER, 1, 1, 2, *[0] * 30, NO_ADAPTER]
    cases = {
        "1 token": partial(_add, 256, (384,), [[16]], [0]),
        "a fused layer, three adapters and none": partial(
            _add, 256, (256, 64, 64), [[16, 16, 16], [8, 0, 8], [0, 0, 0]], mixed
        ),
        "odd sizes and ranks": partial(_add, 75, (41, 7), [[1, 3], [5, 16], [0, 9]], mixed),
    }
    for name, compute in cases.items():
        yield against_reference("add_low_rank", name, compute)


def _add(
    inputs: int,
    part_outputs: tuple[int, ...],
    ranks: Sequence[Sequence[int]],
    slots: list[int],
    rig: Rig,
) -> Results:
    """`ranks` has each part's rank, for each slot."""

    def factors(rank: int, outputs: int) -> Factors:
        a, b = rig.random(rank, inputs, scale=inputs**-0.5), rig.random(outputs, rank, scale=0.5)
        return Factors(a.cpu(), b.cpu())

    shape = LowRankShape(len(ranks), _MAX_RANK, inputs, part_outputs, rig.dtype)
    table = rig.ops.create_low_rank(shape)
    for slot, own in enumerate(ranks):
        # Nothing may remain of the adapter that had the slot before.
        rig.ops.set_low_rank(table, slot, [factors(_MAX_RANK, size) for size in part_outputs])
        pairs = zip(own, part_outputs, strict=True)
        rig.ops.set_low_rank(table, slot, [factors(*pair) if pair[0] else None for pair in pairs])
    x, out = rig.random(len(slots), inputs), rig.random(len(slots), sum(part_outputs))
    rig.ops.add_low_rank(out, x, table, rig.place(torch.tensor(slots, dtype=torch.int32)))
    return {"the output": out}

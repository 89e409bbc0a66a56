"""Cases for attention in which the tokens of an image see each other."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backend_plugin.conformance.batches import BATCHES, Shape, attend, write_prefixes
from backend_plugin.conformance.case import Case, Results, against_reference
from backend_plugin.conformance.rig import Rig
from backend_plugin.conformance.sequences import Sequences
from backend_plugin.core.device import Capabilities
from backend_plugin.core.ops import AttentionOptions, Ops
from backend_plugin.core.plan import DeviceMetadata


@dataclass
class SequencesWithImages(Sequences):
    """Each request has an image at each of these ranges of positions, cut off where a step ends."""

    images: tuple[range, ...] = (range(2, 5), range(5, 16), range(105, 135))

    def plan(self, ops: Ops, spans: Any, phases: Any = None) -> DeviceMetadata:
        ends = {position: image.stop for image in self.images for position in image}
        self._lookahead = [
            min(ends.get(position, position + 1), stop) - position - 1
            for start, stop in spans.values()
            for position in range(start, stop)
        ]
        return super().plan(ops, spans, phases)

    def _attend(
        self, ops: Ops, cache: Any, query: Tensor, plan: DeviceMetadata, options: AttentionOptions
    ) -> Tensor:
        out = query.new_full((len(query), self.heads, self.value_size), math.nan)
        lookahead = query.new_tensor(self._lookahead, dtype=torch.int32)
        ops.lookahead_attention(out, query, cache, lookahead, plan, options)
        return out


def lookahead_cases(capabilities: Capabilities) -> Iterator[Case]:
    for name, window in (("mixed", 0), ("mixed, window of 8", 8)):
        compute = partial(_attend, Shape().fit(capabilities), window)
        yield against_reference("lookahead_attention", name, compute)


def _attend(shape: Shape, window: int, rig: Rig) -> Results:
    batch = BATCHES["mixed"]
    sizes = (shape.kv_heads, shape.group, shape.head_size, shape.value_size, shape.block_size)
    sequences = SequencesWithImages([turn.stop for turn in batch], rig.dtype, *sizes)
    cache = sequences.cache_on(rig)
    write_prefixes(rig.ops, sequences, cache, batch)
    return attend(rig.ops, sequences, cache, batch, sequences.options(window))

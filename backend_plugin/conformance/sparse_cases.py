"""Cases for sparse latent attention: the choice of keys, and attention over a given choice."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backend_plugin.conformance.batches import BATCHES, Batch, Shape, attend, write_prefixes
from backend_plugin.conformance.case import (
    Case,
    Measurement,
    MismatchError,
    Results,
    against_reference,
    require_form,
)
from backend_plugin.conformance.rig import Rig
from backend_plugin.conformance.sequences import Latents
from backend_plugin.core.device import Capabilities
from backend_plugin.core.ops import NO_KEY, AttentionOptions, Ops
from backend_plugin.core.plan import DeviceMetadata

# Some tokens of the batches have fewer keys than this, and some have more.
_COUNT = 24
_INDEX = Shape(kv_heads=1, group=8)
_LATENT = Shape(kv_heads=1, head_size=576, value_size=512)


@dataclass
class IndexKeys(Latents):
    """A step's output is the choice of keys.

    All numbers are small and whole. Every score is then exact in any order of summation, so that
    there is one right choice, and some scores are equal, which tries the rule for ties.
    """

    count: int = _COUNT

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tensors = [tensor.round() for tensor in self.tensors]

    def _attend(
        self, ops: Ops, cache: Any, query: Tensor, plan: DeviceMetadata, options: AttentionOptions
    ) -> Tensor:
        weights = query[:, :, 0].flip(1).contiguous()
        return ops.choose_keys(query, weights, cache, plan, self.count)


@dataclass
class SparseLatents(Latents):
    """Each token attends to a random choice of its keys, which depends only on its position."""

    count: int = _COUNT

    def plan(self, ops: Ops, spans: Any, phases: Any = None) -> DeviceMetadata:
        self._positions = [position for span in spans.values() for position in range(*span)]
        return super().plan(ops, spans, phases)

    def _attend(
        self, ops: Ops, cache: Any, query: Tensor, plan: DeviceMetadata, options: AttentionOptions
    ) -> Tensor:
        chosen = torch.full((len(query), self.count), NO_KEY, dtype=torch.int32)
        for row, position in zip(chosen, self._positions, strict=True):
            order = torch.randperm(position + 1, generator=torch.Generator().manual_seed(position))
            row[: position + 1] = order[: self.count].sort().values
        return ops.sparse_latent_attention(
            query, cache, chosen.to(query.device), plan, options.scale, self.value_size
        )


def sparse_cases(capabilities: Capabilities) -> Iterator[Case]:
    index, latent = _INDEX.fit(capabilities), _LATENT.fit(capabilities)
    for name in ("decode", "mixed"):
        yield Case("choose_keys", f"{name}, {index}", partial(_choose, index, BATCHES[name]))
        compute = partial(_run, SparseLatents, latent, BATCHES[name])
        yield against_reference("sparse_latent_attention", f"{name}, {latent}", compute)


def _run(kind: type[Latents], shape: Shape, batch: Batch, rig: Rig) -> Results:
    sizes = (shape.group, shape.head_size, shape.value_size, shape.block_size)
    sequences = kind([turn.stop for turn in batch], rig.dtype, 1, *sizes)
    cache = sequences.cache_on(rig)
    write_prefixes(rig.ops, sequences, cache, batch)
    return attend(rig.ops, sequences, cache, batch, sequences.options())


def _choose(shape: Shape, batch: Batch, rig: Rig) -> Measurement:
    actual, expected = (_run(IndexKeys, shape, batch, one) for one in (rig, rig.reference()))
    for name, wanted in expected.items():
        require_form(name, actual[name], wanted.shape, wanted.dtype)
        if wrong := (actual[name] != wanted).nonzero().tolist():
            place = tuple(wrong[0])
            raise MismatchError(
                f"{name} has key {actual[name][place]} at {wrong[0]}, not key {wanted[place]}"
            )
    return Measurement(0.0, 0.0, "")

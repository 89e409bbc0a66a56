"""Cases for attention. Each device has its own cache layout, so attention checks writes too."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from backend_plugin.conformance.batches import BATCHES, Batch, Shape, attend, turns, write_prefixes
from backend_plugin.conformance.case import (
    Case,
    Measurement,
    MismatchError,
    Results,
    against_reference,
    compare,
)
from backend_plugin.conformance.encoder_cases import encoder_cases
from backend_plugin.conformance.rig import Cache, Rig
from backend_plugin.conformance.sequences import Sequences
from backend_plugin.core.device import Capabilities
from backend_plugin.core.plan import Phase

_OTHER_SHAPES = (
    Shape(group=1),
    Shape(group=3, head_size=64, value_size=64, block_size=16),
    Shape(group=1, head_size=80, value_size=80, block_size=48),
    Shape(kv_heads=1, head_size=256, value_size=256, block_size=64),
    Shape(group=2, head_size=192),
)
_LATENT = Shape(kv_heads=1, head_size=576, value_size=512, latent=True)
_VARIANTS: dict[str, dict[str, Any]] = {
    "window of 50": {"window": 50},
    "soft cap": {"soft_cap": 1.5},
    "sinks": {"sinks": True},
    "ALiBi": {"alibi": True},
    "sinks, window of 128": {"sinks": True, "window": 128},
}


def attention_cases(capabilities: Capabilities) -> Iterator[Case]:
    usual, latent, mixed = Shape().fit(capabilities), _LATENT.fit(capabilities), BATCHES["mixed"]
    paged = partial(against_reference, "paged_attention")
    for name, batch in BATCHES.items():
        yield paged(f"{name}, {usual}", partial(_attend, usual, batch))
    for shape in (shape.fit(capabilities) for shape in _OTHER_SHAPES):
        yield paged(f"mixed, {shape}", partial(_attend, shape, mixed))
    for name, variant in _VARIANTS.items():
        yield paged(f"mixed, {name}", partial(_attend, usual, mixed, **variant))
    narrow = Shape(head_size=64, value_size=64).fit(capabilities)  # as in gpt-oss
    yield paged(f"mixed, sinks, {narrow}", partial(_attend, narrow, mixed, sinks=True, window=128))
    yield paged("mixed, scale of 0.05", partial(_attend, usual, mixed, scale=0.05))
    for name in ("prefill", "decode", "mixed"):
        compute = partial(_attend, latent, BATCHES[name], scale=0.05)
        yield against_reference("latent_attention", f"{name}, {latent}", compute)
    for op, shape in (("write_kv_cache", usual), ("write_latent_cache", latent)):
        yield against_reference(op, "over rejected drafts", partial(_overwrite, shape))
    for name, shape in (("keys and values", Shape(block_size=32)), ("latents", _LATENT)):
        measure = partial(_move_tiles, shape.fit(capabilities))
        yield Case("cache_tiles", f"{name}, into blocks twice the size", measure)
    yield from encoder_cases()


def _attend(shape: Shape, batch: Batch, rig: Rig, scale: float = 0.0, **variant: Any) -> Results:
    sequences = shape.sequences(batch, rig.dtype)
    options = sequences.options(**variant, device=rig.device.torch_device)
    cache = sequences.cache_on(rig)
    write_prefixes(rig.ops, sequences, cache, batch)
    return attend(rig.ops, sequences, cache, batch, replace(options, scale=scale or options.scale))


def _overwrite(shape: Shape, rig: Rig) -> Results:
    """Rewrite a few tokens, some across a block's end. The tokens beside them must not change."""
    edge = shape.block_size
    batch = turns(Phase.DECODE, (edge + 4, edge + 5), (6, 7))
    sequences = shape.sequences(batch, rig.dtype)
    cache = sequences.cache_on(rig)
    write_prefixes(rig.ops, sequences, cache, batch)
    sequences.tensors = [-tensor for tensor in sequences.tensors]
    spans = {0: (edge - 1, edge + 2), 1: (3, 4)}
    sequences.step(rig.ops, cache, spans, phases={0: Phase.VERIFY, 1: Phase.DECODE})
    return attend(rig.ops, sequences, cache, batch, sequences.options())


def _move_tiles(shape: Shape, rig: Rig) -> Measurement:
    """Copy tiles as KV transfer does between instances that differ in block size and in heads.

    The source holds the heads in reverse order, so that each tile must move to another head. The
    expected result is computed without any copy, so a fault in `cache_tiles` cannot affect it.
    """
    batch = turns(Phase.DECODE, (2 * shape.block_size + 5, 2 * shape.block_size + 6), (9, 10))
    larger = replace(shape, block_size=2 * shape.block_size)
    source, target = shape.sequences(batch, rig.dtype), larger.sequences(batch, rig.dtype)
    for fused in source.tensors:
        for part in source.split(fused)[1:]:
            part.copy_(part.flip(1))
    caches = source.cache_on(rig), target.cache_on(rig)
    # The tiles are taken before the write, so the case fails if they are copies and not views.
    views = zip(_tiles(rig, source, caches[0]), _tiles(rig, target, caches[1]), strict=True)
    write_prefixes(rig.ops, source, caches[0], batch)
    for old, new in views:
        tiles = old.shape[1]
        for old_blocks, new_blocks in zip(source.block_ids, target.block_ids, strict=True):
            for index, block in enumerate(old_blocks):
                first = index % 2 * tiles
                new[new_blocks[index // 2], first : first + tiles] = old[block].flip(1)
    moved = attend(rig.ops, target, caches[1], batch, target.options())
    return compare(moved, _attend(larger, batch, rig.reference()), rig.dtype)


def _tiles(rig: Rig, sequences: Sequences, cache: Cache) -> tuple[Tensor, ...]:
    tokens = rig.device.capabilities.block_size_multiple
    views = rig.ops.cache_tiles(cache, tokens)
    leading = [sequences.block_count, sequences.block_size // tokens, sequences.kv_heads]
    for view in views:
        if list(view.shape[:3]) != leading:
            raise MismatchError(f"a view is {list(view.shape)}, which should begin {leading}")
    return views

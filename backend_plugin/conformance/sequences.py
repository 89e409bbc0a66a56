"""Random attention problems, to run on any device's ops."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from backend_plugin.conformance.rig import Cache, Rig
from backend_plugin.core.ops import AttentionOptions, Ops
from backend_plugin.core.plan import DeviceMetadata, GroupLayout, GroupPlan, Phase
from backend_plugin.runner.batch import Span, plan_spans

# From a request's index to the (start, stop) of its tokens in a step.
Spans = Mapping[int, tuple[int, int]]


@dataclass
class Sequences:
    """Requests' queries, keys and values. Their blocks are shuffled, and none is block 0."""

    lengths: list[int]
    dtype: torch.dtype = torch.bfloat16
    kv_heads: int = 2
    group: int = 3
    head_size: int = 32
    value_size: int = 32
    block_size: int = 16
    seed: int = 0
    tensors: list[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        generator = torch.Generator().manual_seed(self.seed)
        self._sizes = [self.heads * self.head_size, self.kv_heads * self.head_size]
        self._sizes.append(self.kv_heads * self.value_size)
        self.tensors = [
            torch.randn(length, sum(self._sizes), generator=generator).to(self.dtype)
            for length in self.lengths
        ]
        counts = [math.ceil(length / self.block_size) for length in self.lengths]
        self.block_count = sum(counts) + 1
        order = torch.randperm(sum(counts), generator=generator) + 1
        self.block_ids = [part.tolist() for part in order.split(counts)]

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def row_sizes(self) -> tuple[int, ...]:
        """What the cache holds for one token and head."""
        return self.head_size, self.value_size

    def options(
        self,
        window: int = 0,
        soft_cap: float = 0.0,
        sinks: bool = False,
        alibi: bool = False,
        device: torch.device | None = None,
    ) -> AttentionOptions:
        return AttentionOptions(
            self.head_size**-0.5,
            window,
            soft_cap,
            torch.linspace(-2, 4, self.heads).to(device) if sinks else None,
            torch.logspace(-1, -8, self.heads, base=2).to(device) if alibi else None,
        )

    def cache_on(self, rig: Rig) -> Cache:
        return rig.cache(self.block_count, self.kv_heads, self.block_size, self.row_sizes)

    def split(self, fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Strided views, as a fused projection makes them."""
        query, key, value = fused.split(self._sizes, 1)
        return (
            query.unflatten(1, (self.heads, -1)),
            key.unflatten(1, (self.kv_heads, -1)),
            value.unflatten(1, (self.kv_heads, -1)),
        )

    def plan(
        self, ops: Ops, spans: Spans, phases: Mapping[int, Phase] | None = None
    ) -> DeviceMetadata:
        """Without `phases`, every span is part of a prompt."""
        batch = []
        for index, (start, stop) in spans.items():
            phase = phases[index] if phases else Phase.CHUNK if start else Phase.PREFILL
            batch.append(Span([0] * (stop - start), start, phase, [self.block_ids[index]]))
        step = plan_spans(batch, {0: GroupLayout(self.block_size)})
        group = step.groups[0]
        assert isinstance(group, GroupPlan)
        return ops.plan_attention(step, group)

    def step(
        self,
        ops: Ops,
        cache: Cache,
        spans: Spans,
        options: AttentionOptions | None = None,
        phases: Mapping[int, Phase] | None = None,
    ) -> dict[int, Tensor]:
        """Write the spans' keys. With `options`, also attend, and return each span's output."""
        fused = torch.cat([self.tensors[index][slice(*span)] for index, span in spans.items()])
        query, key, value = self.split(fused.to(cache[0].device))
        plan = self.plan(ops, spans, phases)
        self._write(ops, cache, key, value, plan)
        if options is None:
            return {}
        out = self._attend(ops, cache, query, plan, options).cpu()
        parts = out.split([stop - start for start, stop in spans.values()])
        return dict(zip(spans, parts, strict=True))

    def _write(
        self, ops: Ops, cache: Any, key: Tensor, value: Tensor, plan: DeviceMetadata
    ) -> None:
        ops.write_kv_cache(cache, key, value, plan)

    def _attend(
        self, ops: Ops, cache: Any, query: Tensor, plan: DeviceMetadata, options: AttentionOptions
    ) -> Tensor:
        out = query.new_full((len(query), self.heads, self.value_size), math.nan)
        ops.paged_attention(out, query, cache, plan, options)
        return out


class Latents(Sequences):
    """The keys of the one KV head are the latents, and their first elements the values."""

    @property
    def row_sizes(self) -> tuple[int, ...]:
        return (self.head_size,)

    def cache_on(self, rig: Rig) -> Cache:
        if not rig.device.capabilities.separate_rotary_keys:
            return super().cache_on(rig)
        sizes = self.value_size, self.head_size - self.value_size
        return tuple(
            rig.blocks(self.block_count, (self.block_size, 1, n), rig.dtype) for n in sizes
        )

    def _write(
        self, ops: Ops, cache: Any, key: Tensor, value: Tensor, plan: DeviceMetadata
    ) -> None:
        ops.write_latent_cache(cache, key[:, 0], plan)

    def _attend(
        self, ops: Ops, cache: Any, query: Tensor, plan: DeviceMetadata, options: AttentionOptions
    ) -> Tensor:
        return ops.latent_attention(query, cache, plan, options.scale, self.value_size)

"""Random attention problems, to run on any device's ops."""

import math
from dataclasses import dataclass, field

import torch

from backend_plugin.core.ops import AttentionOptions
from backend_plugin.core.plan import GroupLayout
from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.settings import SamplingSettings


@dataclass
class Sequences:
    """Requests' queries, keys and values, with shuffled blocks in a cache that is all NaN."""

    lengths: list[int]
    dtype: torch.dtype = torch.bfloat16
    kv_heads: int = 2
    group: int = 3
    head_size: int = 32
    value_size: int = 32
    block_size: int = 16
    seed: int = 0
    tensors: list = field(init=False)

    def __post_init__(self):
        generator = torch.Generator().manual_seed(self.seed)
        sizes = [self.heads * self.head_size, self.kv_heads * self.head_size]
        sizes.append(self.kv_heads * self.value_size)
        self._sizes = sizes
        self.tensors = [
            torch.randn(length, sum(sizes), generator=generator).to(self.dtype)
            for length in self.lengths
        ]
        counts = [math.ceil(length / self.block_size) for length in self.lengths]
        self._blocks = sum(counts) + 1
        order = torch.randperm(sum(counts), generator=generator) + 1
        self.block_ids = [part.tolist() for part in order.split(counts)]

    @property
    def heads(self):
        return self.kv_heads * self.group

    def options(self, window=0, soft_cap=0.0, sinks=False, alibi=False):
        return AttentionOptions(
            self.head_size**-0.5,
            window,
            soft_cap,
            torch.linspace(-2, 4, self.heads) if sinks else None,
            torch.logspace(-1, -8, self.heads, base=2) if alibi else None,
        )

    def new_cache(self, device="cpu"):
        shape = (self._blocks, self.kv_heads, self.block_size, self.head_size + self.value_size)
        return torch.full(shape, math.nan, dtype=self.dtype, device=device)

    def split(self, fused):
        """Strided views, as a fused projection makes them."""
        query, key, value = fused.split(self._sizes, 1)
        return (
            query.unflatten(1, (self.heads, -1)),
            key.unflatten(1, (self.kv_heads, -1)),
            value.unflatten(1, (self.kv_heads, -1)),
        )

    def plan(self, ops, spans):
        """`spans` maps a request's index to the (start, stop) of its tokens in the step."""
        batch = []
        for index, (start, stop) in spans.items():
            tokens, blocks = [0] * self.lengths[index], [self.block_ids[index]]
            request = Request(str(index), tokens, len(tokens), SamplingSettings(), blocks, start)
            batch.append(Work(request, stop - start))
        step = plan_step(batch, {0: GroupLayout(self.block_size)})
        return ops.plan_attention(step, step.groups[0])

    def step(self, ops, cache, spans, options=None):
        """Write the spans' keys. With `options`, also attend, and return each span's output."""
        fused = torch.cat([self.tensors[index][slice(*span)] for index, span in spans.items()])
        query, key, value = self.split(fused.to(cache.device))
        plan = self.plan(ops, spans)
        ops.write_kv_cache(cache, key, value, plan)
        if options is None:
            return None
        out = query.new_full((len(query), self.heads, self.value_size), math.nan)
        ops.paged_attention(out, query, cache, plan, options)
        parts = out.cpu().split([stop - start for start, stop in spans.values()])
        return dict(zip(spans, parts, strict=True))

    def attend_last(self, ops, counts, options, device="cpu"):
        """The output for each request's last `counts` tokens, in one step on a cached prefix."""
        cache = self.new_cache(device)
        cached = [length - count for length, count in zip(self.lengths, counts, strict=True)]
        if prefixes := {index: (0, size) for index, size in enumerate(cached) if size}:
            self.step(ops, cache, prefixes)
        spans = dict(enumerate(zip(cached, self.lengths, strict=True)))
        return torch.cat(list(self.step(ops, cache, spans, options).values()))

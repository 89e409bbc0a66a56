"""The conformance suite's attention problems, on bare ops and a cache that is all NaN."""

import math

import torch

from backend_plugin.conformance import sequences


class Sequences(sequences.Sequences):
    def new_cache(self, device="cpu"):
        shape = (self.block_count, self.kv_heads, self.block_size, sum(self.row_sizes))
        return torch.full(shape, math.nan, dtype=self.dtype, device=device)

    def attend_last(self, ops, counts, options, device="cpu"):
        """The output for each request's last `counts` tokens, in one step on a cached prefix."""
        cache = self.new_cache(device)
        cached = [length - count for length, count in zip(self.lengths, counts, strict=True)]
        if prefixes := {index: (0, size) for index, size in enumerate(cached) if size}:
            self.step(ops, cache, prefixes)
        spans = dict(enumerate(zip(cached, self.lengths, strict=True)))
        return torch.cat(list(self.step(ops, cache, spans, options).values()))


class Latents(sequences.Latents, Sequences):
    pass

"""The few shapes that passes are padded to, on a device that compiles each shape that it meets."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

DEFAULT_GROWTH = 2**0.5
_PROMPT_MULTIPLE = 16
# Attention copies the keys that it reads, so requests with more context in all get further passes.
_CONTEXT_TOKENS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Shape:
    """The sizes that one pass is padded to.

    A long pass holds many tokens of one request, usually a prefill chunk. A short pass holds a few
    tokens of each of many requests. The kind only chooses a kernel: either computes any phase.
    """

    long: bool
    tokens: int
    requests: int
    width: int  # the most tokens of one request
    blocks: int  # that attention reads; 0 for a long pass that starts its sequence

    def __str__(self) -> str:
        kind = "prefill" if self.long else "decode"
        return f"{kind} of {self.tokens} tokens over {self.blocks} blocks"


def ladder(top: int, growth: float, multiple: int = 1) -> tuple[int, ...]:
    """Ascending sizes that end at `top`, each about `growth` times the one before."""
    sizes, size = {math.ceil(top / multiple)}, top / multiple
    while (size := round(size / growth, 9)) > 0.999:
        sizes.add(math.ceil(size - 1e-6))
    return tuple(size * multiple for size in sorted(sizes))


def fit(size: int, sizes: Sequence[int]) -> int:
    """The smallest of the ascending `sizes` that holds `size`."""
    if size > sizes[-1]:
        raise RuntimeError(f"{size} exceeds the largest bucket, {sizes[-1]}")
    return sizes[bisect_left(sizes, size)]


class Buckets:
    """A set of shapes such that any pass within the given limits fits one of them."""

    def __init__(
        self,
        *,
        tokens: int,  # of a step
        requests: int,
        width: int,  # the most tokens that a request may have in a short pass
        max_length: int,
        block_size: int,
        growth: float = DEFAULT_GROWTH,
        prompts_alone: bool = False,  # whether even a short prompt starts in a long pass
    ) -> None:
        self.prompts_alone = prompts_alone
        self.width, self._requests, self._block_size = width, requests, block_size
        self._blocks_of_one = self.blocks_for(max_length)
        self.long_tokens = ladder(min(tokens, max_length), growth, _PROMPT_MULTIPLE)
        self.short_tokens = ladder(requests * width, growth)
        # Block counts grow faster, since a padding block slows only attention and not every layer.
        self._long_blocks = ladder(self._blocks_of_one, growth**2)
        of_all = min(requests * self._blocks_of_one, self.blocks_for(_CONTEXT_TOKENS_AT_ONCE))
        self.most_blocks = max(self._blocks_of_one, of_all)
        self._short_blocks = ladder(self.most_blocks, growth**2)

    def blocks_for(self, length: int) -> int:
        return math.ceil(length / self._block_size)

    def long(self, tokens: int, length: int) -> Shape:
        """The shape for the last `tokens` of a sequence of `length`."""
        blocks = fit(self.blocks_for(length), self._long_blocks) if length > tokens else 0
        return _long_shape(fit(tokens, self.long_tokens), blocks)

    def short(self, tokens: int, blocks: int) -> Shape:
        tokens = fit(tokens, self.short_tokens)
        requests = min(tokens, self._requests)
        return Shape(False, tokens, requests, self.width, fit(blocks, self._short_blocks))

    def largest(self) -> list[Shape]:
        return [
            _long_shape(self.long_tokens[-1], self._long_blocks[-1]),
            self.short(self.short_tokens[-1], self.most_blocks),
        ]

    def shapes(self) -> list[Shape]:
        """Every shape that can occur, largest first so that a lack of memory shows early."""
        return [*reversed(list(self._long_shapes())), *reversed(list(self._short_shapes()))]

    def _long_shapes(self) -> Iterator[Shape]:
        for below, tokens in pairwise((0, *self.long_tokens)):
            least = self.blocks_for(below + 1)
            for blocks in (0, *(size for size in self._long_blocks if size >= least)):
                yield _long_shape(tokens, blocks)

    def _short_shapes(self) -> Iterator[Shape]:
        for below, tokens in pairwise((0, *self.short_tokens)):
            least = math.ceil((below + 1) / self.width)
            most = min(min(tokens, self._requests) * self._blocks_of_one, self.most_blocks)
            for blocks in self._short_blocks:
                if least <= blocks <= fit(most, self._short_blocks):
                    yield self.short(tokens, blocks)


def _long_shape(tokens: int, blocks: int) -> Shape:
    return Shape(True, tokens, 1, tokens, blocks)

"""One recurrence for the gated delta rule and for Mamba2, in float32.

A head's memory decays, gains key * update, and is then read with the query. In Mamba2 the update
is the value. The delta rule takes a share of what the memory fails to predict of that value.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 64


@dataclass(frozen=True)
class Tokens:
    """The recurrence's inputs, each [..., heads, size]. The last two fields have size 1."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    strength: Tensor | None  # the delta rule's beta, or None for Mamba2

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        strength = None if self.strength is None else change(self.strength)
        return Tokens(
            change(self.query),
            change(self.key),
            change(self.value),
            change(self.log_decay),
            strength,
        )

    def at(self, dim: int, index: int) -> "Tokens":
        return self.map(lambda x: x.select(dim, index))


def advance(token: Tokens, memory: Tensor) -> tuple[Tensor, Tensor]:
    """One token of each request: its output, and the next memory."""
    memory, key, update = (
        memory * token.log_decay.exp()[..., None],
        token.key[..., None],
        token.value,
    )
    if token.strength is not None:
        update = token.strength * (update - (key * memory).sum(-2))
    memory = memory + key * update[..., None, :]
    return (token.query[..., None] * memory).sum(-2), memory


def scan_in_chunks(tokens: Tokens, memory: Tensor) -> tuple[Tensor, Tensor]:
    """One request's outputs and last memory. Each chunk takes only matrix products."""
    count = len(tokens.query)
    size = min(_CHUNK, count)

    def in_chunks(x: Tensor) -> Tensor:
        whole = functional.pad(x, (0, 0, 0, 0, 0, -count % size))
        return whole.unflatten(0, (-1, size)).transpose(1, 2)  # [chunks, heads, size, ...]

    chunks = tokens.map(in_chunks)
    places = torch.arange(size, device=memory.device)
    earlier, later = places[:, None] > places, places[:, None] < places
    # Element [i, j] is how much of token j's update is left at token i. The decays between the two
    # are summed directly, because a difference of two cumulative sums would lose digits.
    left = (chunks.log_decay * earlier).cumsum(2).exp().masked_fill(later, 0)
    left_of_memory = chunks.log_decay.cumsum(2).exp()

    updates, corrections = chunks.value, None
    if chunks.strength is not None:
        # Each update depends on the earlier ones: a triangular system.
        overlap = chunks.strength * (chunks.key @ chunks.key.mT) * left
        solution = _invert_unit_lower(overlap, places) * chunks.strength.mT
        updates, corrections = solution @ updates, solution @ (chunks.key * left_of_memory)
    within, readers = (chunks.query @ chunks.key.mT) * left, chunks.query * left_of_memory
    writers = chunks.key.mT * left[:, :, -1:]

    outputs = []
    for index in range(len(updates)):
        update = updates[index]
        if corrections is not None:
            update = update - corrections[index] @ memory
        outputs.append(readers[index] @ memory + within[index] @ update)
        memory = left_of_memory[index, :, -1:] * memory + writers[index] @ update
    return torch.cat(outputs, 1).transpose(0, 1)[:count], memory


def _invert_unit_lower(matrix: Tensor, places: Tensor) -> Tensor:
    """The inverse of the identity plus `matrix` below its diagonal.

    The inverted diagonal blocks double in size each round. Unlike a power series, that is as
    stable as substitution.
    """
    inverse, size = (places[:, None] == places).float(), 1
    while size < len(places):
        block = places // size
        corner = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ (matrix * corner) @ inverse
        size *= 2
    return inverse

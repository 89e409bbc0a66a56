"""Computes logits a few rows at a time: those of a whole step could take gigabytes."""

from collections.abc import Callable, Iterator

from torch import Tensor

# Each product reads the whole output head, so it should serve many rows.
LOGIT_ROWS_AT_ONCE = 128
# Sampling and scoring hold several copies of the rows that they work on.
_ROWS_IN_A_PART = 32
# The most memory that all this takes, in float32 copies of one product: about three are alive at
# once, and the rest allows for the gaps that they leave in the heap.
LOGIT_COPIES = 7


def logits_in_parts(
    hidden: Tensor, compute_logits: Callable[[Tensor], Tensor]
) -> Iterator[tuple[slice, Tensor]]:
    """Consecutive rows of `hidden`, and their logits."""
    for first in range(0, len(hidden), LOGIT_ROWS_AT_ONCE):
        logits = compute_logits(hidden[first : first + LOGIT_ROWS_AT_ONCE])
        for start in range(0, len(logits), _ROWS_IN_A_PART):
            stop = min(start + _ROWS_IN_A_PART, len(logits))
            yield slice(first + start, first + stop), logits[start:stop]

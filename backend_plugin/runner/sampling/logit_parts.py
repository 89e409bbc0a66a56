"""Computes logits a few rows at a time, because a whole step's logits could take gigabytes."""

from collections.abc import Callable, Iterator

from torch import Tensor

# Each GEMM reads the whole output head from memory, so it should serve many rows.
LOGIT_ROWS_AT_ONCE = 128
# Sampling and scoring hold several copies of the rows that they work on.
_ROWS_IN_A_PART = 32
# The memory to set aside, in float32 copies of one GEMM's result. About three copies exist at once,
# and the rest allows for the fragmentation that they cause in the heap.
LOGIT_COPIES = 7


def logits_in_parts(
    hidden: Tensor, compute_logits: Callable[[Tensor], Tensor]
) -> Iterator[tuple[slice, Tensor]]:
    """Yields slices of the rows of `hidden`, in order, each with its logits."""
    for first in range(0, len(hidden), LOGIT_ROWS_AT_ONCE):
        logits = compute_logits(hidden[first : first + LOGIT_ROWS_AT_ONCE])
        for start in range(0, len(logits), _ROWS_IN_A_PART):
            stop = min(start + _ROWS_IN_A_PART, len(logits))
            yield slice(first + start, first + stop), logits[start:stop]

"""Computes logits a few rows at a time, because a whole step's logits could take gigabytes."""

from collections.abc import Callable, Container, Iterator

from torch import Tensor

# Each GEMM reads the whole output head from memory, so it should serve many rows.
LOGIT_ROWS_AT_ONCE = 128
# Sampling and scoring hold several copies of the rows that they work on.
_ROWS_IN_A_PART = 32
# The memory to set aside, in float32 copies of one GEMM's result. About three copies exist at once,
# and the rest allows for the fragmentation that they cause in the heap.
LOGIT_COPIES = 7


def logits_in_parts(
    hidden: Tensor, compute_logits: Callable[[Tensor], Tensor], joined: Container[int] = ()
) -> Iterator[tuple[slice, Tensor]]:
    """Yields slices of the rows of `hidden`, in order, each with its logits.

    A row in `joined` is always in the same slice as the row before it.
    """
    for whole in _slices(slice(0, len(hidden)), LOGIT_ROWS_AT_ONCE, joined):
        logits = compute_logits(hidden[whole])
        for part in _slices(whole, _ROWS_IN_A_PART, joined):
            yield part, logits[part.start - whole.start : part.stop - whole.start]


def _slices(rows: slice, size: int, joined: Container[int]) -> Iterator[slice]:
    start = rows.start
    while start < rows.stop:
        stop = min(start + size, rows.stop)
        while stop in joined:
            stop += 1
        yield slice(start, stop)
        start = stop

"""Steps whose cache groups have lengths other than the step's."""

from dataclasses import replace

import numpy as np

from backend_plugin.core.plan import Phase


def with_longer_sequences(step):
    """The groups hold only the end of each sequence, as chunked attention's do."""
    return _keeping_groups(step, step.seq_lens + 37 * (1 + np.arange(len(step.seq_lens))))


def with_fresh_sequences(step):
    """Every request is a prefill, and yet the groups hold earlier keys."""
    moved = _keeping_groups(step, np.diff(step.query_starts))
    return replace(moved, phases=(Phase.PREFILL,) * len(step.phases))


def _keeping_groups(step, lengths):
    counts = np.diff(step.query_starts)
    positions = [np.arange(end - count, end) for end, count in zip(lengths, counts, strict=True)]
    return replace(
        step,
        seq_lens=lengths.astype(np.int32),
        positions=np.concatenate(positions),
        groups={i: replace(group, seq_lens=step.seq_lens) for i, group in step.groups.items()},
    )


# Attention over a group must give the same result after either change.
CHANGES = [with_longer_sequences, with_fresh_sequences]

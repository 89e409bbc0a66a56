"""A mode in which every replayed pass is run again by the model, and their bits are compared."""

from contextlib import contextmanager
from unittest import mock

import torch

from backend_plugin.core.plan import NO_SLOT, StatePlan


class StaleReplayError(AssertionError):
    """Something varies from pass to pass that is not among the declared inputs."""


@contextmanager
def checking_replays():
    """For engines in this process, drafters included. `calls.checked` counts the passes."""
    from backend_plugin.host.model.calls import ModelCalls

    run = ModelCalls.run

    def run_both(calls, cache, plan, *inputs, replayable=True, rows_read=None):
        if calls.replayer is None or not replayable:
            return run(calls, cache, plan, *inputs, replayable=False)
        # A recurrent state is read and written in place, so both runs must start from a copy.
        blocks = _written_blocks(plan)
        before = [tensor[blocks] for tensor in cache.tensors]
        with mock.patch.object(calls, "_model", _Counted(calls._model)) as model:
            replayed = run(calls, cache, plan, *inputs, rows_read=rows_read)
        if not model.calls:
            after = [tensor[blocks] for tensor in cache.tensors]
            for tensor, rows in zip(cache.tensors, before, strict=True):
                tensor[blocks] = rows
            outputs = replayed, run(calls, cache, plan, *inputs, replayable=False)
            if rows_read is not None and isinstance(replayed, torch.Tensor):
                outputs = [output[rows_read] for output in outputs]
                unread = torch.ones(len(replayed), dtype=torch.bool)
                unread[rows_read] = False
                replayed[unread] = torch.nan  # so that whatever reads them shows it
            _compare("output", *outputs)
            _compare("cache", after, [tensor[blocks] for tensor in cache.tensors])
            calls.checked = getattr(calls, "checked", 0) + 1
        return replayed

    with mock.patch.object(ModelCalls, "run", run_both):
        yield


class _Counted:
    def __init__(self, model):
        self.model, self.calls = model, 0

    def __call__(self, **inputs):
        self.calls += 1
        return self.model(**inputs)


def _written_blocks(plan):
    blocks = set()
    for group in plan.groups.values():
        written = (
            group.write_slots if isinstance(group, StatePlan) else group.slots // group.block_size
        )
        blocks.update(written.tolist())
    return sorted(blocks - {NO_SLOT})


def _compare(subject, replayed, computed):
    if not isinstance(replayed, torch.Tensor):
        for pair in zip(replayed, computed, strict=True):
            _compare(subject, *pair)
    elif not torch.equal(*(x.contiguous().view(torch.uint8) for x in (replayed, computed))):
        raise StaleReplayError(f"The replay's {subject} differs from the model's.")

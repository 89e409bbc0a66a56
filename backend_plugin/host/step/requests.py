"""Mirrors the scheduler's requests, from the differences that it sends each step."""

import sys
from collections.abc import Callable
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput

from backend_plugin.runner.request import Request, Work

_PLACEHOLDER = -1
_STATE_IS_AHEAD = (
    "This input cannot continue its stream, because the recurrent state has run past the end of "
    "the last answer. Start the server with --no-async-scheduling."
)


def prompt_token_ids(new: NewRequestData) -> list[int]:
    """A new list of the prompt's tokens. Token 0 stands wherever the request gives an embedding.

    The placeholder that vLLM puts at such a position may lie outside the model's vocabulary.
    """
    if new.prompt_token_ids is None:
        return [0] * len(new.prompt_embeds)
    if new.prompt_embeds is None or new.prompt_is_token_ids is None:
        return list(new.prompt_token_ids)
    marked = zip(new.prompt_token_ids, new.prompt_is_token_ids, strict=True)
    return [token if is_token else 0 for token, is_token in marked]


class RequestTable:
    def __init__(self, admit: Callable[[NewRequestData], Request]) -> None:
        self._admit = admit
        self._requests: dict[str, Request] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def update(self, step: SchedulerOutput) -> list[Work]:
        """Applies the scheduler's changes, and returns the step's batch."""
        # Finished requests go first, because a new request in the same step may reuse an id.
        for request_id in step.finished_req_ids:
            if finished := self._requests.pop(request_id, None):
                finished.leave_batch()
        for request_id in step.preempted_req_ids or ():
            if preempted := self._requests.get(request_id):
                preempted.state_slots = {}
                preempted.leave_batch()
        for new in step.scheduled_new_reqs:
            earlier, request = self._requests.get(new.req_id), self._admit(new)
            if earlier:
                earlier.leave_batch()
            if earlier and earlier.prompt_len < request.prompt_len:
                # This is the next input of a streaming session, so its recurrent states carry over.
                request.state_slots = earlier.state_slots
                lengths = [length for _, length in earlier.state_slots]
                if request.computed and request.computed < min(lengths, default=0):
                    request.failure = _STATE_IS_AHEAD
            self._requests[new.req_id] = request

        cached = step.scheduled_cached_reqs
        # A preempted request comes back either here, with all new blocks, or as a new one.
        resumed = getattr(cached, "resumed_req_ids", ())
        for request_id, blocks, computed, output_len in zip(
            cached.req_ids,
            cached.new_block_ids,
            cached.num_computed_tokens,
            cached.num_output_tokens,
            strict=True,
        ):
            request = self._requests[request_id]
            request.computed = computed
            if request_id in resumed:
                request.block_ids = [list(group) for group in blocks]
                request.state_slots.clear()
                if output_len < request.output_len:  # the scheduler has dropped tokens in flight
                    request.follow_scheduler(output_len, ())
            elif blocks is not None:
                for held, added in zip(request.block_ids, blocks, strict=True):
                    held.extend(added)
        if cached.new_token_ids:  # only in a pipeline
            for request_id, output_len, tokens in zip(
                cached.req_ids, cached.num_output_tokens, cached.new_token_ids, strict=True
            ):
                self._requests[request_id].follow_scheduler(output_len, tokens)
        return [
            self._work(request_id, count, step.scheduled_spec_decode_tokens.get(request_id, []))
            for request_id, count in step.num_scheduled_tokens.items()
        ]

    def _work(self, request_id: str, count: int, scheduled_drafts: list[int]) -> Work:
        # The scheduler pads drafts with placeholders. No placeholder can be accepted, nor can any
        # draft after one, so those positions are not computed.
        drafts = list(takewhile(lambda token: token != _PLACEHOLDER, scheduled_drafts))
        placeholders = len(scheduled_drafts) - len(drafts)
        return Work(self._requests[request_id], count - placeholders, drafts, placeholders)


def grammar_masks(grammar: GrammarOutput, step: SchedulerOutput) -> dict[str, NDArray[np.int32]]:
    """Splits the bitmask by request. Each gets one row for each token that it may gain."""
    masks, first = {}, 0
    ids = grammar.structured_output_request_ids
    # After a draft that breaks the grammar, some releases send masks that allow every token. They
    # say where that begins, and those rows must not be sampled from.
    acceptable = getattr(grammar, "num_acceptable_drafts", [sys.maxsize] * len(ids))
    counts = [len(step.scheduled_spec_decode_tokens.get(request_id, ())) for request_id in ids]
    # Older releases send just the rows that each request needs. From 0.33, every request gets
    # enough rows for the most drafts that the config allows.
    rows = len(grammar.grammar_bitmask)
    is_packed = rows == sum(counts) + len(ids)
    for index, (request_id, drafts) in enumerate(zip(ids, counts, strict=True)):
        usable = 0 if acceptable is None else min(drafts, acceptable[index])
        masks[request_id] = grammar.grammar_bitmask[first : first + usable + 1]
        first += drafts + 1 if is_packed else rows // len(ids)
    return masks

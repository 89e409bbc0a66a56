"""Mirrors the scheduler's requests, from the differences that it sends each step."""

import random

from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from backend_plugin.host.sampling_params import sampling_settings
from backend_plugin.runner.request import Request, Work


class RequestTable:
    def __init__(self, vocab_size: int, seed: int) -> None:
        self._vocab_size = vocab_size
        self._seeds = random.Random(seed)
        self._requests: dict[str, Request] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def update(self, step: SchedulerOutput) -> list[Work]:
        """Apply the step's news, and return its batch."""
        # First: an id may be finished and reused within one step.
        for request_id in step.finished_req_ids:
            self._requests.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            self._requests[new.req_id] = self._admit(new)

        cached = step.scheduled_cached_reqs
        # A preempted request comes back either here, with all new blocks, or as a new one.
        resumed = getattr(cached, "resumed_req_ids", ())
        for request_id, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            request = self._requests[request_id]
            request.computed = computed
            if request_id in resumed:
                request.block_ids = [list(group) for group in blocks]
            elif blocks is not None:
                for held, added in zip(request.block_ids, blocks, strict=True):
                    held.extend(added)
        scheduled = step.num_scheduled_tokens.items()
        return [Work(self._requests[request_id], count) for request_id, count in scheduled]

    def _admit(self, new: NewRequestData) -> Request:
        return Request(
            id=new.req_id,
            token_ids=list(new.prefill_token_ids or new.prompt_token_ids),
            prompt_len=len(new.prompt_token_ids),
            sampling=sampling_settings(
                new.sampling_params, self._vocab_size, self._seeds.getrandbits(64)
            ),
            block_ids=[list(group) for group in new.block_ids],
            computed=new.num_computed_tokens,
        )

"""The scheduler's side on a prefill instance.

It stops each request before its last prompt token, which the decode instance computes, and keeps
the request's blocks until they are sent.
"""

import copy
from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from backend_plugin.host.connector.config import control_address
from backend_plugin.host.connector.messages import RankIntroduction, StepOrders
from backend_plugin.host.lora.version import AdapterVersion
from backend_plugin.host.step.sampling_params import PREFILL_ONLY, masked_token_ids
from backend_plugin.transfer.background import Background
from backend_plugin.transfer.channel import Channel
from backend_plugin.transfer.exchange import Prompt
from backend_plugin.transfer.layout import Describe, Description
from backend_plugin.transfer.outcome import Outcome
from backend_plugin.transfer.outgoing import Prefill
from backend_plugin.transfer.rank_cache import BlockTables
from backend_plugin.transfer.tickets import ticket_in

_PREFILLED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


def is_transferable(request: Request) -> bool:
    """Whether a prompt's cache can be sent. If not, the decode instance computes the prompt."""
    tokens, params = request.num_prompt_tokens - 1, request.sampling_params
    adapter: AdapterVersion | None = request.lora_request
    places = (item.mm_position for item in request.mm_features)
    return (
        tokens > 0
        and not request.resumable
        and not (adapter and adapter.failure)
        and not params.skip_reading_prefix_cache
        and params.prompt_logprobs is None
        and params.prompt_logprob_token_ids is None
        and request.prompt_embeds is None  # a prompt is matched by its tokens alone
        and all(place.offset + place.length <= tokens for place in places)
    )


def prompt_of(ticket: str, request: Request) -> Prompt:
    adapter: AdapterVersion | None = request.lora_request
    return Prompt.of(ticket, request.prompt_token_ids, adapter.digest if adapter else "")


class Producer:
    def __init__(self, config: VllmConfig, background: Background) -> None:
        self._address, self._background = control_address(config), background
        self._running: dict[str, tuple[Request, Prompt]] = {}
        # Each request's ticket, by request id, until the workers have finished its transfer.
        self._tickets: dict[str, str] = {}
        self._orders = StepOrders()
        self._masked_tokens = masked_token_ids(config.model_config)

    def introduce(self, ranks: Sequence[RankIntroduction]) -> None:
        description = Description([(rank.address, rank.layout) for rank in ranks])

        async def describe(channel: Channel) -> None:
            await channel.receive(Describe)
            channel.send(description)

        self._background.listen(self._address.host, self._address.port, describe)

    def admit(self, request: Request) -> None:
        ticket = ticket_in(request.kv_transfer_params)
        if ticket is None or ticket in self._tickets.values():
            return
        if not is_transferable(request):
            self._orders.abandoned_tickets.append(ticket)
            return
        self._tickets[request.request_id] = ticket
        self._running[request.request_id] = request, prompt_of(ticket, request)
        _stop_before_last_token(request, self._masked_tokens)

    def finish(self, request: Request, blocks: BlockTables) -> bool:
        """Whether the blocks must be kept."""
        if request.request_id not in self._running:
            return False
        _, prompt = self._running.pop(request.request_id)
        if request.status not in _PREFILLED:
            self._orders.abandoned_tickets.append(self._tickets.pop(request.request_id))
            return False
        self._orders.prefills.append(
            Prefill(request.request_id, prompt, blocks, request.num_preemptions, finished=True)
        )
        return True

    def take_orders(self, step: SchedulerOutput, cache_manager: KVCacheManager) -> StepOrders:
        orders, self._orders = self._orders, StepOrders()
        for request_id, (request, prompt) in self._running.items():
            if request.status == RequestStatus.RUNNING:
                count = step.num_scheduled_tokens.get(request_id)
                end = request.num_computed_tokens + count if count else None
                # The block table goes out in every step, because a sliding window frees blocks
                # without telling the workers.
                blocks = cache_manager.get_block_ids(request_id)
                orders.prefills.append(
                    Prefill(request_id, prompt, blocks, request.num_preemptions, end)
                )
        return orders

    def settle(self, outcome: Outcome) -> None:
        del self._tickets[outcome.request_id]


def _stop_before_last_token(request: Request, masked_tokens: Sequence[int]) -> None:
    last_token = request.prompt_token_ids[-1]
    request.prompt_token_ids = copy.copy(request.prompt_token_ids)  # the front end may share it
    request.prompt_token_ids.pop()
    request._all_token_ids.pop()
    request.num_prompt_tokens -= 1
    request.max_tokens = 1
    request.block_hashes.clear()
    request.update_block_hashes()
    # A draft head's cache at each position depends on the next token, so "sample" the real one.
    # A grammar or --masked-token-ids may forbid that token. Another is then sampled, which can only
    # make later drafts slightly worse.
    if not request.use_structured_output:
        allowed = None if last_token in masked_tokens else [last_token]
        request.sampling_params = SamplingParams(
            temperature=0, max_tokens=1, allowed_token_ids=allowed, extra_args={PREFILL_ONLY: True}
        )

"""The scheduler's side on a decode instance: chooses the prompts to fetch, and tells the proxy."""

from vllm.config import VllmConfig
from vllm.v1.request import Request

from backend_plugin.host.connector.config import control_address, transfer_options
from backend_plugin.host.connector.messages import StepOrders
from backend_plugin.host.connector.producer import is_transferable, prompt_of
from backend_plugin.transfer.background import Background
from backend_plugin.transfer.desk import HeldTicket, TicketDesk
from backend_plugin.transfer.outcome import Outcome
from backend_plugin.transfer.rank_cache import BlockTables
from backend_plugin.transfer.receiver import Load
from backend_plugin.transfer.tickets import ticket_in

# If a prefix cache hit leaves at most this many tokens, they are computed here. The prefill
# instance may lack the prefix, and would then compute all of it for the sake of those few.
_LOCAL_TAIL_TOKENS = 64


class Consumer:
    def __init__(self, config: VllmConfig, background: Background) -> None:
        lifetime = transfer_options(config).request_timeout
        self._desk = TicketDesk(control_address(config), background, lifetime)
        # Both are keyed by request id. A request passes through them only once, so if it is later
        # preempted, it is recomputed here.
        self._undecided: dict[str, HeldTicket] = {}
        self._loading: dict[str, HeldTicket] = {}
        self._loading_tickets: set[str] = set()
        self._orders = StepOrders()

    def admit(self, request: Request) -> None:
        name = ticket_in(request.kv_transfer_params)
        if name and (ticket := self._desk.claim(name)):
            if is_transferable(request):
                self._undecided[request.request_id] = ticket
            else:
                ticket.decide(prefill_needed=False)

    def awaits_sibling(self, request: Request) -> bool:
        """With `n` above 1, one sample loads the prompt, and the rest wait for a prefix hit."""
        return ticket_in(request.kv_transfer_params) in self._loading_tickets

    def tokens_to_load(self, request: Request, cached: int) -> int:
        ticket, missing = self._undecided.get(request.request_id), request.num_tokens - 1 - cached
        if ticket is None or ticket.closed or ticket.withdrawn:
            return 0
        return 0 if cached and missing <= _LOCAL_TAIL_TOKENS else missing

    def allocated(self, request: Request, blocks: BlockTables, to_load: int) -> None:
        if (ticket := self._undecided.pop(request.request_id, None)) is None:
            return
        ticket.decide(prefill_needed=to_load > 0)
        if to_load:
            self._loading[request.request_id] = ticket
            self._loading_tickets.add(ticket.id)
            prompt = prompt_of(ticket.id, request)
            self._orders.loads.append(
                Load(request.request_id, prompt, ticket.producer, prompt.tokens - to_load, blocks)
            )

    def finish(self, request: Request, blocks: BlockTables) -> bool:
        """Never asks to keep the blocks: vLLM already keeps those of a load until it has ended."""
        if ticket := self._undecided.pop(request.request_id, None):
            ticket.decide(prefill_needed=False)
        if ticket := self._loading.get(request.request_id):
            ticket.withdrawn = True
        return False

    def take_orders(self) -> StepOrders:
        orders, self._orders = self._orders, StepOrders()
        for request_id, ticket in self._loading.items():
            if ticket.closed:
                orders.cancelled[request_id] = ticket.closed
            elif ticket.withdrawn:
                orders.withdrawn.append(request_id)
        return orders

    def settle(self, outcome: Outcome) -> None:
        if ticket := self._loading.pop(outcome.request_id, None):
            self._loading_tickets.remove(ticket.id)
            # If the client is still waiting, a request that the peer dropped counts as a failure.
            outcome.cancelled = outcome.cancelled and ticket.withdrawn and not ticket.closed
            ticket.settle(outcome.failure)

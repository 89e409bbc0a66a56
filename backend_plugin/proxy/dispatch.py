"""Takes a request to a decoder, and its prompt to a prefiller."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing

import aiohttp

from backend_plugin.core.log import logger
from backend_plugin.proxy.answer import Answer, Call
from backend_plugin.proxy.completion import Completion
from backend_plugin.proxy.errors import ProxyError
from backend_plugin.proxy.health import greet
from backend_plugin.proxy.instances import (
    CONSUMER,
    PRODUCER,
    Instance,
    InstanceError,
    Pool,
    UnreachableError,
)
from backend_plugin.proxy.options import ProxyOptions
from backend_plugin.transfer.channel import MAX_CONNECTIONS, TransferError
from backend_plugin.transfer.tickets import Ticket, open_ticket

_LOGGED_BYTES = 300  # of a prefiller's refusal
# Each holds a connection to its decoder, which must keep some for health checks.
MAX_REQUESTS = MAX_CONNECTIONS - 96


class Dispatcher:
    def __init__(self, session: aiohttp.ClientSession, options: ProxyOptions, token: str) -> None:
        self._session, self._options, self._token = session, options, token
        self.prefillers = Pool(PRODUCER, options.prefill)
        self.decoders = Pool(CONSUMER, options.decode)
        self._prefills: set[asyncio.Task[UnreachableError | None]] = set()
        self._lacks_prefiller = False

    @asynccontextmanager
    async def answer(self, call: Call, completion: Completion | None) -> AsyncIterator[Answer]:
        """A decoder's answer, once it has begun. Leaving before its end cancels both sides."""
        failed: set[Instance] = set()
        failure = ProxyError(503, "The proxy's /health says why.")
        while decoder := self.decoders.choose(failed):
            if decoder.load >= MAX_REQUESTS:
                raise ProxyError(429, f"Each decoder has {MAX_REQUESTS} requests. Try again later.")
            async with AsyncExitStack() as stack:
                stack.enter_context(decoder.busy())
                answer = Answer(self._session, decoder, self._options.request_timeout)
                stack.callback(answer.close)
                try:
                    if completion and completion.splits and (peer := self._prefiller(failed)):
                        await self._begin_split(stack, answer, decoder, peer, call, completion)
                    else:
                        await answer.begin(call, completion.for_decoder() if completion else None)
                except InstanceError as error:
                    logger.warning("%s", error)
                    failed.add(error.instance)
                    failure = error
                    continue
                if answer.unavailable:  # as a decoder is while it shuts down
                    failed.add(decoder)
                    if self.decoders.candidates(failed):
                        answer.finished = False  # so that its prefill is cancelled
                        continue
                yield answer
                return
        raise failure if self.decoders.live else ProxyError(503, f"No decoder is live. {failure}")

    async def close(self) -> None:
        for task in self._prefills:
            task.cancel()
        await asyncio.gather(*self._prefills, return_exceptions=True)

    def _prefiller(self, failed: set[Instance]) -> Instance | None:
        prefiller = self.prefillers.choose(failed)
        if not prefiller and not self._lacks_prefiller:
            logger.warning("No prefiller can be reached. Decoders compute prompts until one can.")
        self._lacks_prefiller = not prefiller
        return prefiller

    async def _begin_split(
        self,
        stack: AsyncExitStack,
        answer: Answer,
        decoder: Instance,
        prefiller: Instance,
        call: Call,
        completion: Completion,
    ) -> None:
        with ExitStack() as load:
            load.enter_context(prefiller.busy())  # from now, so that a burst is spread
            ticket = await self._open_ticket(stack, decoder, prefiller)
            answer.ticket = ticket
            decision = asyncio.create_task(ticket.prefill_needed(self._options.request_timeout))
            prefill = asyncio.create_task(
                self._prefill(prefiller, ticket, decision, call, completion)
            )
            held = load.pop_all()
        self._prefills.add(prefill)
        prefill.add_done_callback(self._prefills.discard)
        prefill.add_done_callback(lambda _: held.close())

        @stack.callback
        def end_prefill() -> None:
            decision.cancel()
            if not answer.finished:
                prefill.cancel()

        body = completion.for_decoder(ticket.kv_transfer_params)
        beginning = asyncio.create_task(answer.begin(call, body))
        try:
            await asyncio.wait([beginning, prefill], return_when=asyncio.FIRST_COMPLETED)
            if prefill.done() and (unreachable := prefill.result()):
                raise unreachable  # A ticket names its prefiller, so another needs a new start.
            await beginning
        finally:
            beginning.cancel()

    async def _open_ticket(
        self, stack: AsyncExitStack, decoder: Instance, prefiller: Instance
    ) -> Ticket:
        seconds = self._options.health_timeout
        try:
            # Were the decoder to find it dead, its load-failure policy might fail the request.
            await greet(prefiller.control, self._token, seconds)
        except TransferError as error:
            raise prefiller.drop_as_unreachable(error) from None
        try:
            return await stack.enter_async_context(
                open_ticket(decoder.control, prefiller.control, self._token, seconds)
            )
        except TransferError as error:
            raise decoder.drop_as_unreachable(error) from None

    async def _prefill(
        self,
        prefiller: Instance,
        ticket: Ticket,
        decision: asyncio.Task[bool],
        call: Call,
        completion: Completion,
    ) -> UnreachableError | None:
        """May outlast the decoder's answer. Returns the error if the prompt was not taken."""
        try:
            if not await decision:
                return None
            with closing(Answer(self._session, prefiller, self._options.request_timeout)) as answer:
                await answer.begin(call, completion.for_prefiller(ticket.kv_transfer_params))
            if answer.status != 200:
                said = answer.first[:_LOGGED_BYTES].decode(errors="replace")
                kind = UnreachableError if answer.unavailable else InstanceError
                raise kind(prefiller, f"it answered with status {answer.status}, {said!r}")
        except (ProxyError, TransferError) as error:
            logger.warning("A prefill was given up. %s", error)
            ticket.give_up(str(error))
            return error if isinstance(error, UnreachableError) else None
        return None

"""Sends a request to a decode instance, and its prompt to a prefill instance."""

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

_LOGGED_BYTES = 300  # of the body of a prefill instance's error
# The limit for each decode instance. Every request holds one of that instance's control
# connections, and some must stay free for health checks.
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
        """Yields a decode instance's answer once it has begun, trying others if one fails.

        Leaving the block before the answer ends cancels the request on both instances.
        """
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
                    if completion and (prefiller := self._choose_prefiller(completion, failed)):
                        await self._begin_pair(stack, answer, decoder, prefiller, call, completion)
                    else:
                        await answer.begin(call, completion.for_decoder() if completion else None)
                except InstanceError as error:
                    logger.warning("%s", error)
                    failed.add(error.instance)
                    failure = error
                    continue
                if answer.unavailable:  # for example, because it is shutting down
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

    def _choose_prefiller(self, completion: Completion, failed: set[Instance]) -> Instance | None:
        """Returns None if the decode instance must compute the prompt itself."""
        if not completion.can_disaggregate:
            return None
        prefiller = self.prefillers.choose(failed)
        if not prefiller and not self._lacks_prefiller:
            logger.warning("No prefiller can be reached. Decoders compute prompts until one can.")
        self._lacks_prefiller = not prefiller
        return prefiller

    async def _begin_pair(
        self,
        stack: AsyncExitStack,
        answer: Answer,
        decoder: Instance,
        prefiller: Instance,
        call: Call,
        completion: Completion,
    ) -> None:
        """Starts the request on both instances, and returns when the answer has begun."""
        with ExitStack() as load:
            # The load counts before the prompt is sent, so that a burst spreads over the instances.
            load.enter_context(prefiller.busy())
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
                # A ticket names its prefill instance, so trying another means starting again.
                raise unreachable
            await beginning
        finally:
            beginning.cancel()

    async def _open_ticket(
        self, stack: AsyncExitStack, decoder: Instance, prefiller: Instance
    ) -> Ticket:
        seconds = self._options.health_timeout
        try:
            # Check that the prefill instance is alive. If the decode instance found it dead, its
            # kv_load_failure_policy might fail a request that another instance could serve.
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
        """Sends the prompt once the decode instance asks for it. This may outlast the answer.

        Returns the error if the prefill instance never took the prompt, so another may be tried.
        """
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

"""The vLLM servers behind the proxy: their health, their load and the choice among them."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import aiohttp
from aiohttp.http import HttpProcessingError

from backend_plugin.core.log import logger
from backend_plugin.proxy.errors import ProxyError
from backend_plugin.proxy.options import origin_of
from backend_plugin.transfer.channel import Address

PRODUCER, CONSUMER = "kv_producer", "kv_consumer"
# Retries are limited, so that a request which crashes its server cannot crash all of them.
MAX_TRIES_PER_SIDE = 3


class InstanceError(ProxyError):
    """One instance failed a request, which another instance may still serve."""

    def __init__(self, instance: "Instance", reason: str) -> None:
        super().__init__(502, f"The {instance} failed: {reason}")
        self.instance = instance


class UnreachableError(InstanceError):
    """The instance never got the request, or turned it away as it was shutting down or full."""


class Instance:
    control: Address  # its kv_port, which the first successful health check finds

    def __init__(self, role: str, url: str) -> None:
        self.role, self.url = role, origin_of(url)
        self.problem: str | None = "it has not been checked yet"
        self.load = 0  # the number of running requests
        self.failed_checks = 0  # in a row
        self._waits: dict[asyncio.Timeout, float] = {}  # each with the time when it began

    def __str__(self) -> str:
        return f"{'prefiller' if self.role == PRODUCER else 'decoder'} at {self.url}"

    @property
    def live(self) -> bool:
        return self.problem is None

    def admit(self, control: Address) -> None:
        self.control, self.problem = control, None
        logger.info("The %s is live, with its kv_port at %s.", self, control)

    def drop(self, reason: str) -> None:
        """Sends this instance no new requests until a health check admits it again."""
        if reason != self.problem:
            logger.warning("The %s is out of use: %s", self, reason)
        self.problem = reason

    def drop_as_unreachable(self, cause: Exception) -> UnreachableError:
        self.drop(describe(cause))
        return UnreachableError(self, describe(cause))

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    @asynccontextmanager
    async def waiting(self, seconds: float) -> AsyncIterator[None]:
        """Bounds one wait for this instance's HTTP server, and turns failures into ProxyErrors."""
        deadline = asyncio.timeout(seconds)
        self._waits[deadline] = time.monotonic()
        try:
            async with deadline:
                yield
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self.drop_as_unreachable(error) from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            # A single bad request can cause this, so only the health checks drop the instance.
            raise InstanceError(self, f"the connection broke ({describe(error)})") from None
        except TimeoutError:
            if deadline not in self._waits:
                raise InstanceError(self, f"it stopped answering ({self.problem})") from None
            raise ProxyError(
                504, f"The {self} sent nothing for {seconds:g} s, the proxy's --request-timeout."
            ) from None
        finally:
            self._waits.pop(deadline, None)

    def end_waits(self, begun_before: float) -> None:
        for deadline, begun in list(self._waits.items()):
            if begun < begun_before and not deadline.expired():
                del self._waits[deadline]
                deadline.reschedule(0)


class Pool:
    """The instances of one role."""

    def __init__(self, role: str, urls: Sequence[str]) -> None:
        self.instances = [Instance(role, url) for url in urls]
        self._turns = list(self.instances)  # the last one chosen comes last

    @property
    def live(self) -> bool:
        return any(instance.live for instance in self.instances)

    def candidates(self, failed: Collection[Instance]) -> list[Instance]:
        """The instances left to try for a request that has already failed on `failed`."""
        untried = [instance for instance in self._turns if instance not in failed]
        if len(self._turns) - len(untried) >= MAX_TRIES_PER_SIDE:
            return []
        return [instance for instance in untried if instance.live]

    def choose(self, failed: Collection[Instance]) -> Instance | None:
        """The least loaded candidate, preferring those that passed their last health check.

        Candidates that are equal take turns.
        """
        if not (candidates := self.candidates(failed)):
            return None
        chosen = min(candidates, key=lambda instance: (instance.failed_checks > 0, instance.load))
        self._turns.remove(chosen)
        self._turns.append(chosen)
        return chosen


def describe(error: Exception) -> str:
    return str(error) or type(error).__name__

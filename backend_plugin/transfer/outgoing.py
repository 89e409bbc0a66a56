"""What a prefiller rank knows of one ticket. The engine's thread and the loop's both use it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from backend_plugin.transfer.exchange import Prompt
from backend_plugin.transfer.layout import LayerShard
from backend_plugin.transfer.outcome import Outcome
from backend_plugin.transfer.rank_cache import BlockTables


@dataclass(frozen=True)
class Prefill:
    """A request that holds blocks, as the scheduler sees it at the start of a step."""

    request_id: str
    prompt: Prompt
    blocks: BlockTables
    preemptions: int = 0
    end: int | None = None  # tokens computed after this step, if it has a part in it
    finished: bool = False  # the scheduler keeps its blocks until we report it


@dataclass
class Outgoing:
    outcome: Outcome = field(default_factory=lambda: Outcome(""))
    prefill: Prefill | None = None  # None while the request has no blocks
    computed: dict[str, int] = field(default_factory=dict)  # tokens, by layer
    fence: Callable[[], None] = lambda: None
    prefill_ended: float | None = None
    idle_since: float = field(default_factory=time.monotonic)
    # One event for each open connection, set when there may be more to send.
    pulls: set[asyncio.Event] = field(default_factory=set)
    landed: int = 0  # decoder ranks that have everything
    complete: bool = False

    def follow(self, prefill: Prefill | None) -> None:
        old, self.prefill = self.prefill, prefill
        if prefill is None or (old and old.preemptions != prefill.preemptions):
            self.computed.clear()  # what was sent stays valid
        if prefill:
            self.outcome.request_id = prefill.request_id
            if prefill.finished and not (old and old.finished):
                self.idle_since = time.monotonic()

    def ready_rows(self, name: str, shard: LayerShard) -> int:
        """A row is sent once, so only when nothing will be added to it."""
        computed, prefill = self.computed.get(name, 0), self.prefill
        if prefill and computed >= prefill.prompt.tokens:
            return shard.rows(prefill.prompt.tokens)
        return computed // shard.row_tokens if shard.row_tokens else 0

    def end_pull(
        self, pull: asyncio.Event, decoder_ranks: int, failure: str, *, cancelled: bool = False
    ) -> None:
        self.pulls.remove(pull)
        self.idle_since = now = time.monotonic()
        if failure:
            self.outcome.fail(failure, cancelled=cancelled)
            self.wake()
        else:
            self.landed += 1
            self.complete = self.landed >= decoder_ranks
            self.outcome.seconds = now - (self.prefill_ended or now)

    def wake(self) -> None:
        for event in self.pulls:
            event.set()

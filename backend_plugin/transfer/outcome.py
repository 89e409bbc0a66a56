"""How a request's transfer ended on one rank."""

from dataclasses import dataclass


@dataclass
class Outcome:
    request_id: str
    bytes: int = 0
    # The wait for the cache to arrive. A prefill rank counts from the end of the prefill, and a
    # decode rank from the start of the load.
    seconds: float = 0.0
    failure: str | None = None  # why the cache did not arrive
    cancelled: bool = False  # the failure is only that the request ended first

    def merge(self, other: "Outcome") -> None:
        self.bytes += other.bytes
        self.seconds = max(self.seconds, other.seconds)
        if other.failure:
            self.fail(other.failure, cancelled=other.cancelled)

    def fail(self, reason: str, *, cancelled: bool = False) -> None:
        """The first reason is kept, except that a fault replaces a cancellation."""
        if not self.failure or (self.cancelled and not cancelled):
            self.failure, self.cancelled = reason, cancelled

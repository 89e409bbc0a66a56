"""How a request's transfer ended on one rank."""

from dataclasses import dataclass


@dataclass
class Outcome:
    request_id: str
    bytes: int = 0
    # On a prefiller, from the end of prefill until all had landed. On a decoder, the whole wait.
    seconds: float = 0.0
    failure: str | None = None

    def merge(self, other: "Outcome") -> None:
        self.bytes += other.bytes
        self.seconds = max(self.seconds, other.seconds)
        self.failure = self.failure or other.failure

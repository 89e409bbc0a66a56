"""The proxy's options, checked before anything starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from yarl import URL

from backend_plugin.core.errors import PluginError
from backend_plugin.transfer.hosts import bare_host


@dataclass(frozen=True)
class ProxyOptions:
    """Each field is a flag of `backend-plugin proxy`. Times are in seconds."""

    prefill: Sequence[str]
    decode: Sequence[str]
    host: str
    port: int
    max_body_bytes: int
    request_timeout: float
    client_timeout: float
    health_interval: float
    health_timeout: float
    shutdown_timeout: float = 30.0

    def __post_init__(self) -> None:
        if not bare_host(self.host).strip():  # which would mean every interface
            raise PluginError("--host is empty. Give an address, such as 127.0.0.1.")
        if not 0 <= self.port <= 65535:
            raise PluginError(f"--port must be from 0 to 65535, not {self.port}.")
        for name in _POSITIVE:
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise PluginError(
                    f"--{name.replace('_', '-')} must be positive and finite, not {value}."
                )
        if not 0 <= self.shutdown_timeout < math.inf:
            raise PluginError(
                f"--shutdown-timeout must be finite and at least 0, not {self.shutdown_timeout}."
            )
        origins = [origin_of(url) for url in (*self.prefill, *self.decode)]
        if repeated := [origin for origin in origins if origins.count(origin) > 1]:
            raise PluginError(f"{repeated[0]} is given twice. List each instance once.")


_POSITIVE = (
    "max_body_bytes",
    "request_timeout",
    "client_timeout",
    "health_interval",
    "health_timeout",
)


def origin_of(text: str) -> str:
    """Validates an instance's URL, and normalizes it so that duplicates compare equal."""
    if "@" in text:
        raise PluginError(
            "An instance's URL cannot hold a user or password. Each client's Authorization "
            "header is passed on instead."
        )
    try:
        url = URL(text)
        if url.scheme not in ("http", "https"):
            raise ValueError("it must start with http:// or https://")
        if not url.host or not url.port or any(letter.isspace() for letter in text):
            raise ValueError("its host or port is not valid")
        if url.path != "/" or url.query_string or url.fragment:
            raise ValueError("nothing may follow the port")
    except ValueError as error:
        raise PluginError(
            f"{text!r} is not an instance's URL, such as http://127.0.0.1:8101 or "
            f"http://[::1]:8101: {error}."
        ) from None
    return str(url.origin())

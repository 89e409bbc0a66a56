"""The error with which the proxy answers a request that no instance has answered."""

from http import HTTPStatus

import msgspec


class ProxyError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = HTTPStatus(status), param

    def to_json(self) -> bytes:
        """The body of an OpenAI error, with the same fields as vLLM's own errors."""
        kind = self.status.phrase.title().replace(" ", "").removesuffix("Error") + "Error"
        # aiohttp turns a peer's invalid UTF-8 into lone surrogates, which JSON cannot hold.
        message = str(self).encode(errors="replace").decode()
        error = {"message": message, "type": kind, "param": self.param, "code": self.status}
        return msgspec.json.encode({"error": error})

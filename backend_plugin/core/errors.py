"""The plugin's errors. Each message names the cause and the way out."""


class PluginError(RuntimeError):
    """The plugin cannot start as configured."""


class UnsupportedError(PluginError):
    """A model or setting that this backend does not run."""

    def __init__(self, subject: str, way_out: str | None = None) -> None:
        # One argument is a finished message: pickle rebuilds an exception that way.
        super().__init__(
            subject
            if way_out is None
            else f"vllm-backend-plugin does not support {subject}. {way_out}"
        )


class ServerFault(str):
    """Why a request has failed, where the request itself is not to blame."""

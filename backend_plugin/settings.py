"""Every environment variable and `--additional-config` option."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields

from backend_plugin.core.errors import PluginError

_PREFIX = "BACKEND_PLUGIN_"


@dataclass(frozen=True)
class Variables:
    """Each field is read from BACKEND_PLUGIN_<FIELD>. An empty variable counts as unset."""

    device: str | None = None
    isa: str | None = None
    vllm_version: str | None = None
    reference_torch_device: str = "cpu"
    transfer_token: str = ""
    keep_freed_memory: str = "1"

    @classmethod
    def read(cls) -> "Variables":
        known = {_PREFIX + field.name.upper(): field.name for field in fields(cls)}
        given = {name: value for name, value in os.environ.items() if name in known}
        return cls(**{known[name]: value.strip() for name, value in given.items() if value.strip()})

    def keeps_freed_memory(self) -> bool:
        if self.keep_freed_memory not in ("0", "1"):
            raise PluginError(
                f"{_PREFIX}KEEP_FREED_MEMORY must be 0 or 1, not {self.keep_freed_memory!r}."
            )
        return self.keep_freed_memory == "1"

    @classmethod
    def misspelt(cls) -> list[str]:
        """The variables that have our prefix but no meaning.

        They are not an error, because Kubernetes sets such names for a service of this name.
        """
        known = {_PREFIX + field.name.upper() for field in fields(cls)}
        return sorted(name for name in os.environ if name.startswith(_PREFIX) and name not in known)


@dataclass(frozen=True)
class Options:
    """The keys of vLLM's `--additional-config`."""

    threads: int | None = None
    adaptive_drafting: bool = True
    bucket_growth: float | None = None
    replay: bool = True

    def __post_init__(self) -> None:
        growth = self.bucket_growth
        if growth is not None and not (type(growth) in (int, float) and 1.1 <= growth <= 1000):
            raise PluginError(
                f"--additional-config: bucket_growth must be from 1.1 to 1000, not {growth!r}."
            )
        for name in ("adaptive_drafting", "replay"):
            if not isinstance(value := getattr(self, name), bool):
                raise PluginError(
                    f"--additional-config: {name} must be true or false, not {value!r}."
                )
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise PluginError(
                f"--additional-config: threads must be a positive integer, not {self.threads!r}."
            )

    @classmethod
    def parse(cls, additional_config: object) -> "Options":
        import msgspec  # vLLM brings it, and `doctor` must start even without vLLM

        if not isinstance(additional_config, Mapping):
            raise PluginError(f"--additional-config must be an object, not {additional_config!r}.")
        known = {field.name: field.type for field in fields(cls)}
        problems, values = [], {}
        for name, value in additional_config.items():
            if name not in known:
                problems.append(
                    f"--additional-config has no option {name!r}. "
                    f"The options are: {', '.join(known)}."
                )
                continue
            # Helm charts often quote numbers. A value that does not convert is refused below.
            with suppress(msgspec.ValidationError):
                value = msgspec.convert(value, known[name], strict=False)
            try:
                values[name] = getattr(cls(**{name: value}), name)
            except PluginError as error:
                problems.append(str(error))
        if problems:
            raise PluginError(" ".join(problems))
        return cls(**values)

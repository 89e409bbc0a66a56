"""The keys of `kv_connector_extra_config`."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from backend_plugin.core.errors import PluginError

Seconds = Annotated[float, msgspec.Meta(ge=2, le=86400)]


class TransferOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    timeout: Seconds = 20.0  # how long a peer may be silent
    request_timeout: Seconds = 600.0  # from a request's ticket to its cache, queues included
    layerwise: bool = True
    mooncake_protocol: Literal["tcp", "rdma"] = "tcp"
    # RDMA adapters, separated by commas.
    device_name: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]*\Z")] = ""

    @classmethod
    def parse(cls, extra_config: Mapping[str, object]) -> "TransferOptions":
        try:
            options = msgspec.convert(extra_config, cls, strict=False)  # Helm charts quote numbers
        except (msgspec.ValidationError, UnicodeError) as error:
            raise PluginError(
                f"kv_connector_extra_config: {error}. "
                f"The keys are: {', '.join(cls.__struct_fields__)}."
            ) from None
        if options.device_name and options.mooncake_protocol != "rdma":
            raise PluginError('kv_connector_extra_config: device_name needs the protocol "rdma".')
        return options

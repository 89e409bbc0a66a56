"""Checks `--kv-transfer-config`."""

import os

from vllm.config import VllmConfig

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.settings import Variables
from backend_plugin.transfer.background import Background
from backend_plugin.transfer.channel import Address
from backend_plugin.transfer.hosts import bare_host
from backend_plugin.transfer.options import TransferOptions

_NAME = "MooncakeLayerwiseConnector"
_MODULE = "backend_plugin.host.connector.connector"
# Fields of vLLM's config that this connector has no use for, with their defaults. Some releases
# lack some of them.
_UNUSED_FIELDS = {
    "enable_permute_local_kv": False,
    "kv_buffer_size": 1e9,
    "kv_ip": "127.0.0.1",
    "kv_parallel_size": 1,
    "kv_rank": None,
}


def settle_connector(config: VllmConfig) -> None:
    """Checks the config, and adds our module's path to it before vLLM looks the connector up."""
    if (transfer := config.kv_transfer_config) is None:
        return
    if transfer.kv_connector != _NAME or transfer.kv_connector_module_path not in (None, _MODULE):
        raise UnsupportedError(f"the KV connector {transfer.kv_connector}", f"Use {_NAME}.")
    if transfer.kv_role not in ("kv_producer", "kv_consumer"):
        raise UnsupportedError(f"kv_role {transfer.kv_role}", "Use kv_producer or kv_consumer.")
    for name, default in _UNUSED_FIELDS.items():
        if getattr(transfer, name, default) != default:
            raise UnsupportedError(
                f"{name} in --kv-transfer-config",
                "Leave it out: sizes come from the handshake, and the address from VLLM_HOST_IP.",
            )
    if not 0 < transfer.kv_port < 2**16:
        raise PluginError(f"kv_port must be from 1 to 65535, not {transfer.kv_port}.")
    transfer_options(config)
    transfer.kv_connector_module_path = _MODULE


def transfer_options(config: VllmConfig) -> TransferOptions:
    return TransferOptions.parse(config.kv_transfer_config.kv_connector_extra_config)


def own_host() -> str:
    """The address that we listen on and give to peers. It is loopback without VLLM_HOST_IP."""
    return bare_host(os.environ.get("VLLM_HOST_IP", "")) or "127.0.0.1"


def control_address(config: VllmConfig) -> Address:
    return Address(own_host(), config.kv_transfer_config.kv_port)


def start_background(config: VllmConfig) -> Background:
    return Background(Variables.read().transfer_token, transfer_options(config).timeout)

"""The Gaudi device's attention backend."""

from backend_plugin.host.attention import PluginAttentionBackend

_BLOCK_SIZE = 128  # Intel's default


class HpuAttentionBackend(PluginAttentionBackend):
    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return _BLOCK_SIZE

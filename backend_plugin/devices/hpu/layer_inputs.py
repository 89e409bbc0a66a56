"""What is computed just before a decoder layer runs, and so stays out of its compiled graph."""

from typing import Any

from backend_plugin.core.plan import DeviceMetadata
from backend_plugin.devices.hpu.recurrent import RecurrentMetadata
from backend_plugin.host.layers.latent_cache import LatentCache


def prepare_metadata(layer: Any, metadata: DeviceMetadata) -> DeviceMetadata:
    """`layer` is one of the decoder layer's attention or recurrent layers."""
    if isinstance(metadata, RecurrentMetadata):
        return metadata.after_reading(layer.kv_cache)
    if isinstance(layer, LatentCache):
        metadata.masks(0, layer.kv_cache.dtype)
    else:
        # With new keys, cross-attention has metadata for writing them, and then that for reading.
        reads = metadata[-1] if isinstance(metadata, tuple) else metadata
        reads.masks(layer.impl.window, layer.dtype)
    return metadata

"""A cache of one block, for running the model before the real cache's size is known."""

import torch
from vllm.config import VllmConfig, set_current_vllm_config

from backend_plugin.core.device import Device
from backend_plugin.core.plan import GroupLayout
from backend_plugin.host.cache_layers import cache_layers, cache_parts, is_recurrent
from backend_plugin.host.cache_planner import HAS_LAYER_CONFIGS, describe_layers
from backend_plugin.host.kv_cache import KVCache


class ScratchCache(KVCache):
    """Layers of one layout form a group. Creating the real cache replaces it."""

    def __init__(self, config: VllmConfig, device: Device) -> None:
        self._config, self._device = config, device
        with set_current_vllm_config(config):
            described = describe_layers(config)
        self._groups, self._group_of = [], {}
        for name, layer in cache_layers(config).items():
            owner = described[getattr(layer, "kv_sharing_target_layer_name", None) or name]
            spec = owner.spec if HAS_LAYER_CONFIGS else owner
            parts = tuple(
                torch.zeros(1, *part.shape, dtype=part.dtype, device=device.torch_device)
                for part in cache_parts(layer, spec)
            )
            layer.kv_cache = parts if len(parts) > 1 else parts[0]
            if (layout := GroupLayout(spec.block_size, is_recurrent(spec))) not in self._groups:
                self._groups.append(layout)
            self._group_of[name] = self._groups.index(layout)
        self.group_count = len(self._groups)

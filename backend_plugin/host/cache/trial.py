"""A small cache for a trial step, before vLLM has sized the real one."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.kv_cache_interface import KVCacheSpec

from backend_plugin.core.device import Device
from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.host.cache.layers import is_recurrent
from backend_plugin.host.cache.parts import allocate_part
from backend_plugin.host.cache.planner import CacheGroup, describe_layers, spec_of


class TrialCache(KVCache):
    """Holds requests of the given lengths, in tensors that all layers of one shape share.

    A step on it needs as much working memory as a real step. Its results mean nothing, because
    the layers overwrite each other's cache.
    """

    def __init__(self, config: VllmConfig, device: Device, lengths: Sequence[int]) -> None:
        with set_current_vllm_config(config):
            layers = describe_layers(config)
        kinds: dict[tuple[int, bool], dict[str, KVCacheSpec]] = defaultdict(dict)
        for name, layer in layers.items():
            spec = spec_of(layer)
            kinds[spec.block_size, is_recurrent(spec)][name] = spec
        self._arrange(config, device, [CacheGroup(size, own) for (size, _), own in kinds.items()])

        self.block_ids: list[list[list[int]]] = [[] for _ in lengths]  # by request, then by group
        tensors = {}
        for (block_size, _), specs in kinds.items():
            end = 1  # no request owns block 0
            for held, length in zip(self.block_ids, lengths, strict=True):
                start, end = end, end - (-length // block_size)
                held.append(list(range(start, end)))
            parts = {part for name in specs for part in self._parts(name)}
            shared = {part: allocate_part(device, part, end) for part in parts}
            tensors.update(
                {name: tuple(map(shared.__getitem__, self._parts(name))) for name in specs}
            )
        self._bind(tensors)

    def release(self) -> None:
        """Drop every reference to the tensors, so that the real cache can have their memory."""
        self.tensors = []
        for layer in self._layers.values():
            layer.kv_cache = torch.empty(0)

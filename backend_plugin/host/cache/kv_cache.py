"""Allocates the KV cache that vLLM's cache config describes, and binds it to the layers."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, create_kv_cache_views

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError
from backend_plugin.core.memory import format_bytes
from backend_plugin.core.plan import DeviceMetadata, GroupLayout, GroupPlan, StatePlan, StepPlan
from backend_plugin.host.attention import CROSS, ENCODER_ONLY
from backend_plugin.host.cache.layers import (
    attending_layers,
    attention_chunk_size,
    attention_kind,
    bind_cache,
    cache_layers,
    cache_owner,
    cache_parts,
    is_recurrent,
)
from backend_plugin.host.cache.parts import DeclaresCacheParts, Part, allocate_part, view_parts
from backend_plugin.host.cache.planner import CacheGroup, read_group
from backend_plugin.runner.chunked_attention import split_into_chunks
from backend_plugin.runner.cross_attention import EncoderKeys

# Names one set of attention metadata. It is a group's index, or ENCODER_ONLY for layers without a
# cache. A group's layers that attend within chunks add the chunk size, and those that attend to an
# encoder add CROSS.
MetadataKey = int | str | tuple[int, int | str]


class KVCache:
    """The cache of one rank. `tensors` lists each of its tensors once, with blocks outermost.

    For a model without cache layers, such as an encoder, it has no groups and no tensors.
    """

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, device: Device) -> None:
        self._arrange(config, device, [read_group(group) for group in cache_config.kv_cache_groups])
        if device.capabilities.separate_state_storage:
            self._bind(self._allocate_separately(cache_config))
        else:
            self._bind(self._allocate_overlaid(cache_config))

    def _arrange(self, config: VllmConfig, device: Device, groups: list[CacheGroup]) -> None:
        self._config, self._device = config, device
        self._layers = cache_layers(config)
        self._specs = {name: spec for group in groups for name, spec in group.specs.items()}
        self._group_of = {name: i for i, group in enumerate(groups) for name in group.specs}
        self.group_count = len(groups)
        self._claimed_blocks = 0
        self._groups = [
            GroupLayout(group.block_size, any(map(is_recurrent, group.specs.values())))
            for group in groups
        ]

    def _bind(self, tensors: dict[str, tuple[Tensor, ...]]) -> None:
        in_blocks = {
            id(tensor): part.in_blocks(tensor)
            for name, own in tensors.items()
            for part, tensor in zip(self._parts(name), own, strict=True)
        }
        self.tensors = list(in_blocks.values())

        for name, layer in self._layers.items():
            owner = name if name in tensors else cache_owner(layer)
            bind_cache(layer, tensors[owner])
            self._group_of[name] = self._group_of[owner]

        self._metadata_keys: dict[str, MetadataKey] = dict(self._group_of)
        self._chunkings, self._cross_groups = set[tuple[int, int]](), set[int]()
        for name, layer in self._layers.items():
            if size := attention_chunk_size(layer):
                self._metadata_keys[name] = chunking = self._group_of[name], size
                self._chunkings.add(chunking)
            elif attention_kind(layer) == CROSS:
                self._metadata_keys[name] = self._group_of[name], CROSS
                self._cross_groups.add(self._group_of[name])
        encoders = attending_layers(self._config).keys() - self._layers.keys()
        self._metadata_keys.update(dict.fromkeys(encoders, ENCODER_ONLY))
        self._has_encoder = bool(encoders)

    def prepare_blocks(self, step: SchedulerOutput) -> None:
        """Zero and copy the blocks that the scheduler names, before the step runs."""
        self._claim_unused_blocks(step)
        # Indexing with a list would make the host wait for an accelerator, once for each tensor.
        upload = self._device.ops.upload
        if step.new_block_ids_to_zero:
            blocks = upload(np.array(step.new_block_ids_to_zero))
            for tensor in self.tensors:
                tensor.index_fill_(0, blocks, 0)
        if copies := step.kv_cache_block_copies:
            sources = upload(np.array([copy.src_block_id for copy in copies]))
            targets = upload(np.array([copy.dst_block_id for copy in copies]))
            for tensor in self.tensors:
                tensor[targets] = tensor[sources]

    def groups_of(self, layer_names: Collection[str]) -> dict[int, GroupLayout]:
        """The cache groups that hold any of these layers, by index."""
        indices = sorted({self._group_of[name] for name in layer_names})
        return {index: self._groups[index] for index in indices}

    def plan_groups(
        self, step: StepPlan, encoder_keys: EncoderKeys | None = None
    ) -> dict[MetadataKey, DeviceMetadata]:
        """The device's attention metadata for each of the step's cache groups.

        The device gets the step as the group sees it, so that it finds the group's lengths even
        if it only reads `step.seq_lens`.
        """
        ops = self._device.ops
        metadata: dict[MetadataKey, DeviceMetadata] = {
            index: ops.plan_recurrence(step, group)
            if isinstance(group, StatePlan)
            else ops.plan_attention(step.seen_by(group), group)
            for index, group in step.groups.items()
        }
        for index, size in self._chunkings:
            if isinstance(group := step.groups.get(index), GroupPlan):
                metadata[index, size] = ops.plan_attention(*split_into_chunks(step, group, size))
        if self._has_encoder:
            tokens = len(step.token_ids)
            metadata[ENCODER_ONLY] = ops.plan_encoder_attention(step.query_starts, tokens)
        if encoder_keys is not None:
            for index in self._cross_groups:
                metadata[index, CROSS] = self._plan_cross_attention(step, encoder_keys, index)
        return metadata

    def _plan_cross_attention(
        self, step: StepPlan, keys: EncoderKeys, index: int
    ) -> DeviceMetadata:
        """The metadata for reading. In a pass with new keys, it follows that for writing them."""
        plan, block_size = self._device.ops.plan_attention, self._groups[index].block_size
        reads = plan(*keys.plan_reads(step, index, block_size))
        return (plan(*keys.plan_writes(index, block_size)), reads) if keys.new else reads

    def forward_context(
        self, step: StepPlan, metadata: Mapping[MetadataKey, DeviceMetadata]
    ) -> AbstractContextManager[None]:
        """vLLM's forward context, in which each layer finds its group's attention metadata."""
        by_layer = {
            name: metadata[key] for name, key in self._metadata_keys.items() if key in metadata
        }
        return set_forward_context(by_layer, self._config, num_tokens=len(step.token_ids))

    def _claim_unused_blocks(self, step: SchedulerOutput) -> None:
        """Tell the device of the blocks that this step is the first to use.

        The scheduler hands out unused blocks in ascending order, so one number tracks them.
        """
        tables = [request.block_ids for request in step.scheduled_new_reqs]
        tables += filter(None, step.scheduled_cached_reqs.new_block_ids)
        end = 1 + max((max(ids, default=0) for table in tables for ids in table), default=0)
        if end > self._claimed_blocks:
            self._device.claim_blocks(self.tensors, slice(self._claimed_blocks, end))
            self._claimed_blocks = end

    def _parts(self, name: str) -> tuple[Part, ...]:
        return cache_parts(self._layers[name], self._specs[name])

    def _allocate_overlaid(self, cache_config: KVCacheConfig) -> dict[str, tuple[Tensor, ...]]:
        """All groups view one buffer, which is safe because a block has one group at a time."""
        if not cache_config.kv_cache_tensors:
            return {}
        memory = self._device.allocate_cache(
            max(tensor.size for tensor in cache_config.kv_cache_tensors)
        )
        layout = self._config.cache_config.get_resolved_kv_cache_layout()
        tensors: dict[str, tuple[Tensor, ...]] = {}
        for tensor in cache_config.kv_cache_tensors:
            spec = self._specs[tensor.layers[0]]
            views = create_kv_cache_views(
                memory, spec, cache_config.num_blocks_of(tensor), layout, tensor
            )
            for name, view in zip(tensor.layers, views, strict=True):
                if isinstance(self._layers[name], DeclaresCacheParts):
                    tensors[name] = view_parts(view, self._parts(name))
                else:
                    tensors[name] = (view,)
        return tensors

    def _in_sharing_order(self) -> list[str]:
        """The layers with a cache, in an order that keeps a decoder layer's two caches apart.

        Its cross-attention would otherwise share a tensor with its self-attention. A compiled
        layer would then write that tensor twice, and a compiler can do only one write in place.
        """
        cross = [name for name in self._specs if attention_kind(self._layers[name]) == CROSS]
        return [*(name for name in self._specs if name not in cross), *cross[1:], *cross[:1]]

    def _allocate_separately(self, cache_config: KVCacheConfig) -> dict[str, tuple[Tensor, ...]]:
        """Give each part a storage of its own. `describe_layers` told vLLM what that costs.

        A block belongs to one group at a time, so the nth use of a part in one group shares its
        tensor with the nth use of that part in every other group.
        """
        uses = Counter[tuple[int, Part]]()
        places: dict[str, list[tuple[Part, int]]] = {name: [] for name in self._specs}
        for name in self._in_sharing_order():
            own, group = places[name], self._group_of[name]
            for part in self._parts(name):
                own.append((part, uses[group, part]))
                uses[group, part] += 1
        distinct = dict.fromkeys(place for own in places.values() for place in own)
        needed = cache_config.num_blocks * sum(part.nbytes for part, _ in distinct)
        planned = max((tensor.size for tensor in cache_config.kv_cache_tensors), default=0)
        if needed > planned:
            raise PluginError(
                f"The layers' caches differ in shape, and take {format_bytes(needed)} where vLLM "
                f"planned {format_bytes(planned)}. Add --disable-hybrid-kv-cache-manager, or use "
                "one pipeline stage."
            )
        shared = {
            place: allocate_part(self._device, place[0], cache_config.num_blocks)
            for place in distinct
        }
        return {name: tuple(shared[place] for place in own) for name, own in places.items()}

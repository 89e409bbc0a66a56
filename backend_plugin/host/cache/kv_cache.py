"""Allocates the cache that vLLM planned, and binds it to the layers."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, create_kv_cache_views

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError
from backend_plugin.core.memory import format_bytes
from backend_plugin.core.plan import GroupLayout, StatePlan, StepPlan
from backend_plugin.host.cache.layers import Part, cache_layers, cache_parts, is_recurrent
from backend_plugin.host.cache.planner import CacheGroup, read_group


class KVCache:
    def __init__(self, config: VllmConfig, plan: KVCacheConfig, device: Device) -> None:
        self._arrange(config, device, [read_group(group) for group in plan.kv_cache_groups])
        if device.capabilities.separate_state_storage:
            self._bind(self._allocate_separately(plan))
        else:
            self._bind(self._allocate_overlaid(plan))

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
        self.tensors = list(
            {id(part): part for parts in tensors.values() for part in parts}.values()
        )

        for name, layer in self._layers.items():
            owner = getattr(layer, "kv_sharing_target_layer_name", None) or name
            parts = tensors[owner]
            layer.kv_cache = parts if len(parts) > 1 else parts[0]
            self._group_of[name] = self._group_of[owner]

    def prepare_blocks(self, step: SchedulerOutput) -> None:
        """Do what the scheduler asks before a step."""
        self._claim_unused_blocks(step)
        if blocks := step.new_block_ids_to_zero:
            for tensor in self.tensors:
                tensor[blocks] = 0
        if copies := step.kv_cache_block_copies:
            sources = [copy.src_block_id for copy in copies]
            targets = [copy.dst_block_id for copy in copies]
            for tensor in self.tensors:
                tensor[targets] = tensor[sources]

    def groups_of(self, layer_names: Collection[str]) -> dict[int, GroupLayout]:
        indices = sorted({self._group_of[name] for name in layer_names})
        return {index: self._groups[index] for index in indices}

    def plan_groups(self, step: StepPlan) -> dict[int, Any]:
        """What the device prepares for the layers of each of the step's groups."""
        ops = self._device.ops
        return {
            index: ops.plan_recurrence(step, group)
            if isinstance(group, StatePlan)
            else ops.plan_attention(step, group)
            for index, group in step.groups.items()
        }

    def forward_context(
        self, step: StepPlan, plans: Mapping[int, Any]
    ) -> AbstractContextManager[None]:
        """Within it, each layer finds its group's plan as `attn_metadata`."""
        by_layer = {name: plans[index] for name, index in self._group_of.items() if index in plans}
        return set_forward_context(by_layer, self._config, num_tokens=len(step.token_ids))

    def _claim_unused_blocks(self, step: SchedulerOutput) -> None:
        """The scheduler hands out unused blocks in ascending order."""
        tables = [request.block_ids for request in step.scheduled_new_reqs]
        tables += filter(None, step.scheduled_cached_reqs.new_block_ids)
        end = 1 + max((max(ids, default=0) for table in tables for ids in table), default=0)
        if end > self._claimed_blocks:
            self._device.claim_blocks(self.tensors, slice(self._claimed_blocks, end))
            self._claimed_blocks = end

    def _parts(self, name: str) -> tuple[Part, ...]:
        return cache_parts(self._layers[name], self._specs[name])

    def _allocate_overlaid(self, plan: KVCacheConfig) -> dict[str, tuple[Tensor, ...]]:
        """All groups view one buffer. A block belongs to one of them at a time."""
        memory = self._device.allocate_cache(max(tensor.size for tensor in plan.kv_cache_tensors))
        layout = self._config.cache_config.get_resolved_kv_cache_layout()
        tensors: dict[str, tuple[Tensor, ...]] = {}
        for tensor in plan.kv_cache_tensors:
            spec = self._specs[tensor.layers[0]]
            views = create_kv_cache_views(memory, spec, plan.num_blocks_of(tensor), layout, tensor)
            for name, view in zip(tensor.layers, views, strict=True):
                tensors[name] = _carve(view, *self._parts(name)) if is_recurrent(spec) else (view,)
        return tensors

    def _allocate_separately(self, plan: KVCacheConfig) -> dict[str, tuple[Tensor, ...]]:
        """Each part is a storage of its own. `describe_layers` told the planner what that costs.

        A block belongs to one group at a time, so groups share their parts of one shape.
        """
        taken, places = Counter[tuple[int, Part]](), {}
        for name in self._specs:
            uses = [(self._group_of[name], part) for part in self._parts(name)]
            places[name] = [(use[1], taken[use]) for use in uses]
            taken.update(uses)
        distinct = dict.fromkeys(place for own in places.values() for place in own)
        needed = plan.num_blocks * sum(part.nbytes for part, _ in distinct)
        if needed > (planned := max((tensor.size for tensor in plan.kv_cache_tensors), default=0)):
            raise PluginError(
                f"The layers' caches differ in shape, and take {format_bytes(needed)} where vLLM "
                f"planned {format_bytes(planned)}. Add --disable-hybrid-kv-cache-manager, or use "
                "one pipeline stage."
            )
        shared = {
            place: allocate_part(self._device, place[0], plan.num_blocks) for place in distinct
        }
        return {name: tuple(shared[place] for place in own) for name, own in places.items()}


def allocate_part(device: Device, part: Part, blocks: int) -> Tensor:
    return device.allocate_cache(blocks * part.nbytes).view(part.dtype).view(-1, *part.shape)


def _carve(pages: Tensor, conv: Part, recurrent: Part) -> tuple[Tensor, Tensor]:
    """Both states from each block's bytes. The recurrent one leads, and so stays aligned."""
    rows = pages.flatten(1)

    def view(part: Part, offset: int) -> Tensor:
        return rows[:, offset : offset + part.nbytes].view(part.dtype).unflatten(1, part.shape)

    return view(conv, recurrent.nbytes), view(recurrent, 0)

"""Allocates the cache that vLLM planned, and binds it to the layers."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, create_kv_cache_views

from backend_plugin.core.device import Device
from backend_plugin.core.plan import StepPlan
from backend_plugin.host.cache_planner import read_group


class KVCache:
    def __init__(self, config: VllmConfig, plan: KVCacheConfig, device: Device) -> None:
        self._device = device
        groups = [read_group(group) for group in plan.kv_cache_groups]
        self.block_sizes = [group.block_size for group in groups]
        self._group_of = {name: i for i, group in enumerate(groups) for name in group.specs}

        # Groups overlay one buffer: a block belongs to one of them at a time.
        memory = device.allocate_cache(max(tensor.size for tensor in plan.kv_cache_tensors))
        layout = config.cache_config.get_resolved_kv_cache_layout()
        views: dict[str, Tensor] = {}
        for tensor in plan.kv_cache_tensors:
            first = tensor.layers[0]
            spec = groups[self._group_of[first]].specs[first]
            made = create_kv_cache_views(memory, spec, plan.num_blocks_of(tensor), layout, tensor)
            views.update(zip(tensor.layers, made, strict=True))
        self._views = list(views.values())

        for name, layer in config.compilation_config.static_forward_context.items():
            owner = getattr(layer, "kv_sharing_target_layer_name", None) or name
            if owner in views:
                layer.bind_kv_cache(views[owner])
                self._group_of[name] = self._group_of[owner]

    def prepare_blocks(self, step: SchedulerOutput) -> None:
        """Do what the scheduler asks before a step."""
        if blocks := step.new_block_ids_to_zero:
            for view in self._views:
                view[blocks] = 0
        if copies := step.kv_cache_block_copies:
            sources = [copy.src_block_id for copy in copies]
            targets = [copy.dst_block_id for copy in copies]
            for view in self._views:
                view[targets] = view[sources]

    def plan_layers(self, step: StepPlan) -> dict[str, Any]:
        """Each layer's `attn_metadata`."""
        plans = [self._device.ops.plan_attention(step, group) for group in step.groups]
        return {name: plans[group] for name, group in self._group_of.items()}

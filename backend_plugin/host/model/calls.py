"""Calls a model for one step, through the device's replayer where that is safe."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig

from backend_plugin.core.device import Device
from backend_plugin.core.plan import StepPlan
from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.settings import Options


class ModelCalls:
    def __init__(self, model: Any, config: VllmConfig, device: Device) -> None:
        self._model = device.wrap_model(model)
        wanted = Options.parse(config.additional_config).replay
        # A replay would leave out what ranks send each other.
        alone = config.parallel_config.world_size == 1
        self.replayer = device.create_replayer() if wanted and alone else None

    def run(
        self, cache: KVCache, step: StepPlan, inputs: Mapping[str, Any], *, replayable: bool = True
    ) -> Any:
        """`inputs` are the model's keyword arguments."""
        plans = cache.plan_groups(step)

        def forward(arguments: Mapping[str, Any]) -> Any:
            with cache.forward_context(step, plans):
                return self._model(**arguments)

        if self.replayer is None or not replayable:
            return forward(inputs)
        return self.replayer.run(forward, inputs, [*plans.values()])

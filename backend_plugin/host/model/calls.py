"""Calls a model for one forward pass, through the device's replayer where that is safe."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context

from backend_plugin.core.device import Device
from backend_plugin.core.plan import StepPlan
from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.host.parallel.communicator import is_replayable
from backend_plugin.runner.cross_attention import EncoderKeys
from backend_plugin.settings import Options


class ModelCalls:
    def __init__(self, model: nn.Module, config: VllmConfig, device: Device) -> None:
        self._model = device.wrap_model(model)
        captures = device.capabilities.captures_graphs
        wanted = Options.parse(config.additional_config).replay
        wanted = wanted and not (captures and config.model_config.enforce_eager)
        # A pipeline's stages hand on their tensors in objects that a replay cannot bind.
        possible = config.parallel_config.pipeline_parallel_size == 1 and (
            captures or is_replayable(get_tp_group())
        )
        self.replayer = device.create_replayer() if wanted and possible else None

    def run(
        self,
        cache: KVCache,
        plan: StepPlan,
        inputs: Mapping[str, Any],
        side_inputs: Mapping[str, Tensor | Hashable] | None = None,
        encoder_keys: EncoderKeys | None = None,
        *,
        replayable: bool = True,
        rows_read: Sequence[int] | None = None,
    ) -> Any:
        """`inputs` are the model's keyword arguments. `PassInputs` describes the next two.

        If `rows_read` is given, the output's other rows may hold anything.
        """
        metadata = cache.plan_groups(plan, encoder_keys)
        side_inputs = side_inputs or {}
        if clashing := inputs.keys() & side_inputs.keys():
            raise ValueError(f"The side input {min(clashing)} is named like a model's argument.")

        # A replayer passes its own copies of the tensors, so nothing here may use the originals.
        def forward(given: Mapping[str, Any]) -> Any:
            with cache.forward_context(plan, metadata):
                for name in side_inputs:
                    get_forward_context().additional_kwargs[name] = given[name]
                return self._model(**{name: given[name] for name in inputs})

        declared = {**inputs, **side_inputs}
        if self.replayer is None or not replayable:
            return forward(declared)
        if rows_read is not None and hasattr(self.replayer, "run_for_rows"):
            return self.replayer.run_for_rows(forward, declared, [*metadata.values()], rows_read)
        return self.replayer.run(forward, declared, [*metadata.values()])

"""Drives a KV connector in each step, through vLLM's worker-side API."""

import copy
from collections.abc import Collection, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
)
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from backend_plugin.host.cache.layers import cache_layers
from backend_plugin.host.cache.planner import read_group
from backend_plugin.host.step.participant import Participant, PassInputs


@runtime_checkable
class ExtendedConnector(Protocol):
    """Two things that vLLM's API has no method for. A connector that has both is told of them.

    A connector that wraps others, as `MultiConnector` does, would have to pass both calls on.
    """

    def register_models(self, models: Sequence[nn.Module]) -> None:
        """The target model and then any drafter. Called just before `register_kv_caches`."""

    def drop_requests(self, request_ids: Collection[str]) -> None:
        """What the coming pass writes for these requests is meaningless, and must not be saved."""


class KVTransfer(Participant):
    """Calls `save_kv_layer` once in each step for each layer, as soon as its cache is complete.

    vLLM's attention layer would make that call itself, if the connector were in vLLM's global
    variable. But recurrent layers would not, nor would a replay, and a padded step would make it
    before its last pass. So our layers report here instead, and any that did not are saved when
    the step ends.
    """

    def __init__(
        self, config: VllmConfig, cache_config: KVCacheConfig, models: Sequence[nn.Module]
    ) -> None:
        self._config = config
        self.connector: KVConnectorBase_V1 = KVConnectorFactory.create_connector(
            config=config, role=KVConnectorRole.WORKER, kv_cache_config=cache_config
        )
        self._extended = self.connector if isinstance(self.connector, ExtendedConnector) else None
        # A layer that is in no group reads another layer's cache.
        owners = {
            name for group in cache_config.kv_cache_groups for name in read_group(group).specs
        }
        layers = {name: layer for name, layer in cache_layers(config).items() if name in owners}
        self._caches = {name: layer.kv_cache for name, layer in layers.items()}
        self._unsaved: dict[str, None] = {}  # in the order of the layers
        if self._extended:
            self._extended.register_models(models)
        self.connector.register_kv_caches(self._caches)

        target_modules = set(models[0].modules())
        for name, layer in layers.items():
            if layer in target_modules:  # a drafter writes to its layers several times in a step
                getattr(layer, "impl", layer).on_cached = partial(self._save, name)

    def introduction(self) -> dict[tuple[int, int], KVConnectorHandshakeMetadata] | None:
        """What this rank tells the scheduler's connector at start-up, by (stage, rank)."""
        if (metadata := self.connector.get_handshake_metadata()) is None:
            return None
        return {(get_pp_group().rank_in_group, get_tensor_model_parallel_rank()): metadata}

    def begin_step(self, step: SchedulerOutput) -> None:
        self.connector.handle_preemptions(step.kv_connector_metadata)
        self.connector.bind_connector_metadata(step.kv_connector_metadata)

    def blocks_ready(self, step: SchedulerOutput) -> None:
        with set_forward_context(None, self._config):
            self.connector.start_load_kv(get_forward_context())
        if step.total_num_scheduled_tokens:
            self._unsaved = dict.fromkeys(self._caches)
            # All at once, because a replay cannot stop between two layers.
            for name in self._caches:
                self.connector.wait_for_layer_load(name)

    def before_pass(self, inputs: PassInputs) -> None:
        if inputs.failures and self._extended:
            self._extended.drop_requests(inputs.failures.keys())

    def end_step(self, step: SchedulerOutput, output: ModelRunnerOutput) -> ModelRunnerOutput:
        connector = self.connector
        for name in [*self._unsaved]:
            self._save(name)
        connector.finish_forward()
        connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        report = KVConnectorOutput(
            finished_sending=results.finished_sending or None,
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_cache_events=connector.get_kv_connector_kv_cache_events(),
        )
        connector.clear_connector_metadata()
        if not report.is_empty():
            output = copy.copy(output)
            output.kv_connector_output = report
        return output

    def close(self) -> None:
        self.connector.shutdown()

    def _save(self, name: str) -> None:
        if name in self._unsaved:  # a trial pass belongs to no step, and saves nothing
            del self._unsaved[name]
            # Each device has attention metadata of its own kind, which no connector could read.
            self.connector.save_kv_layer(name, self._caches[name], None)

"""The Mooncake connector. vLLM makes one in the scheduler, and one in each worker.

This file has the scheduler's half of its API, and worker.py has the workers'.
"""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from backend_plugin.core.log import logger
from backend_plugin.host.connector.consumer import Consumer
from backend_plugin.host.connector.messages import RankIntroduction, StepOrders
from backend_plugin.host.connector.metrics import TransferMetrics, TransferStats
from backend_plugin.host.connector.producer import Producer
from backend_plugin.host.connector.worker import WorkerSide
from backend_plugin.transfer.outcome import Outcome


class MooncakeLayerwiseConnector(WorkerSide, SupportsHMA):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            side = Producer if vllm_config.kv_transfer_config.is_kv_producer else Consumer
            self._side: Producer | Consumer = side(vllm_config, self._background)
        self._outcomes: dict[str, Outcome] = {}  # of the ranks that have finished
        self._stats = TransferStats()

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], RankIntroduction]
    ) -> None:
        if isinstance(self._side, Producer):
            self._side.introduce([metadata[place] for place in sorted(metadata)])

    def on_new_request(self, request: Request) -> None:
        self._side.admit(request)

    def may_load_async(self, request: Request) -> bool:
        return isinstance(self._side, Consumer) and self._side.tokens_to_load(request, 0) > 0

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if isinstance(self._side, Producer):
            return 0, False
        if self._side.awaits_sibling(request):
            return None, False  # the scheduler asks again
        tokens = self._side.tokens_to_load(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if isinstance(self._side, Consumer):
            self._side.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepOrders:
        if isinstance(self._side, Producer):
            return self._side.take_orders(scheduler_output, self._kv_cache_manager)
        return self._side.take_orders()

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        return self._side.finish(request, block_ids), None

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        reported = connector_output.kv_connector_worker_meta
        for one in reported.outcomes if reported else ():
            self._outcomes.setdefault(one.request_id, Outcome(one.request_id)).merge(one)
        for request_id in (
            *(connector_output.finished_sending or ()),
            *(connector_output.finished_recving or ()),
        ):
            outcome = self._outcomes.pop(request_id)
            self._side.settle(outcome)
            if outcome.failure and not outcome.cancelled:
                logger.warning("The KV transfer of %s failed: %s.", request_id, outcome.failure)
            self._stats.record(outcome)

    def get_kv_connector_stats(self) -> TransferStats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, TransferStats()
        return stats

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TransferStats:
        return TransferStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> TransferMetrics:
        return TransferMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

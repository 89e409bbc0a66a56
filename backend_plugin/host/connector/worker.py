"""The half of the Mooncake connector that runs in each worker: it sends or receives the cache."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.forward_context import ForwardContext
from vllm.v1.kv_cache_interface import KVCacheConfig

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.connector.config import own_host, start_background, transfer_options
from backend_plugin.host.connector.messages import RankIntroduction, RankOutcomes, StepOrders
from backend_plugin.host.connector.rank_layout import describe_rank_cache
from backend_plugin.host.current import current_device
from backend_plugin.transfer.mooncake import MooncakeTransport
from backend_plugin.transfer.outcome import Outcome
from backend_plugin.transfer.receiver import Receiver
from backend_plugin.transfer.sender import Sender


class WorkerSide(KVConnectorBase_V1):
    """An `ExtendedConnector`. A prefill instance has a sender, and a decode instance a receiver."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._background = start_background(vllm_config)
        self._models: Sequence[nn.Module] = ()
        self._sender: Sender | None = None
        self._receiver: Receiver | None = None
        self._introduction: RankIntroduction | None = None
        # The transfer's own names of the layers that are sent during the pass, by vLLM's names.
        self._sent_early: dict[str, str] = {}
        self._finished: list[Outcome] = []

    def register_models(self, models: Sequence[nn.Module]) -> None:
        self._models = models

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        if not self._models:
            raise UnsupportedError(
                f"{type(self).__name__} inside another connector or vLLM's own model runner",
                "Name it directly in --kv-transfer-config, and leave out --worker-cls.",
            )
        config, device = self._vllm_config, current_device()
        cache = describe_rank_cache(config, self._kv_cache_config, self._models, device)
        options, self._fence = transfer_options(config), device.fence
        transport, background = MooncakeTransport(own_host(), options), self._background
        if config.kv_transfer_config.is_kv_producer:
            self._sender = Sender(
                cache.layers, own_host(), transport, background, options.layerwise
            )
            self._introduction = RankIntroduction(self._sender.address, cache.layout)
            self._sent_early = cache.target_keys if options.layerwise else {}
        else:
            place = get_world_group().rank, get_world_group().world_size
            self._receiver = Receiver(
                cache.layout, cache.layers, *place, transport, background, device.fence
            )

    def get_handshake_metadata(self) -> RankIntroduction | None:
        return self._introduction

    def handle_preemptions(self, kv_connector_metadata: StepOrders) -> None:
        """Stops reading the blocks that have gone to another request, before they are written."""
        if self._sender:
            orders = kv_connector_metadata
            self._sender.begin_step(orders.prefills, orders.abandoned_tickets)

    def start_load_kv(self, forward_context: ForwardContext, **kwargs: Any) -> None:
        if receiver := self._receiver:
            orders: StepOrders = self._get_connector_metadata()
            for load in orders.loads:
                receiver.start(load)
            for request_id, reason in orders.cancelled.items():
                receiver.cancel(request_id, reason)
            for request_id in orders.withdrawn:
                receiver.withdraw(request_id)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """There is nothing to wait for: a request is scheduled only once its cache has arrived."""

    def drop_requests(self, request_ids: Collection[str]) -> None:
        if self._sender:
            self._sender.abandon(request_ids)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        if self._sender and (key := self._sent_early.get(layer_name)):
            self._sender.layers_done([key], self._fence)

    def wait_for_save(self) -> None:
        """Releases the remaining layers for sending. The scheduler keeps the blocks meanwhile."""
        if self._sender:
            self._sender.end_step(self._fence)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        side = self._sender or self._receiver
        finished = side.take_finished() if side else []
        self._finished += finished
        ids = {outcome.request_id for outcome in finished}
        if self._sender:
            return KVConnectorTransferResults(finished_sending=ids)
        # Failures are named by request: with several cache groups, vLLM cannot map a block to one.
        failed = {outcome.request_id for outcome in finished if outcome.failure}
        return KVConnectorTransferResults(finished_recving=ids, failed_recving=failed)

    def build_connector_worker_meta(self) -> RankOutcomes | None:
        finished, self._finished = self._finished, []
        return RankOutcomes(finished) if finished else None

    def shutdown(self) -> None:
        self._background.close()

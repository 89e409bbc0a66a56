"""A worker's part in transfers. The model runner calls it around each step."""

from collections.abc import Sequence
from functools import partial

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank, get_world_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput

from backend_plugin.core.device import Device
from backend_plugin.host.connector.config import own_host, start_background, transfer_options
from backend_plugin.host.connector.messages import RankIntroduction, RankOutcomes, StepOrders
from backend_plugin.host.connector.rank_layout import survey_rank
from backend_plugin.transfer.mooncake import MooncakeTransport
from backend_plugin.transfer.receiver import Receiver
from backend_plugin.transfer.sender import Sender


class WorkerTransfer:
    sender: Sender | None = None
    receiver: Receiver | None = None

    def __init__(
        self, config: VllmConfig, plan: KVCacheConfig, models: Sequence[nn.Module], device: Device
    ) -> None:
        survey, options = survey_rank(config, plan, models, device), transfer_options(config)
        transport = MooncakeTransport(own_host(), options)
        self._layout, self._fence = survey.layout, device.fence
        self._background = background = start_background(config)
        if not config.kv_transfer_config.is_kv_producer:
            place = get_world_group().rank, get_world_group().world_size
            self.receiver = Receiver(
                survey.layout, survey.layers, *place, transport, background, device.fence
            )
            return
        self.sender = Sender(survey.layers, own_host(), transport, background, options.layerwise)
        if options.layerwise:
            for key, module in survey.target_modules.items():
                reporter = getattr(module, "impl", module)
                reporter.on_cached = partial(self.sender.layers_done, [key], device.fence)

    def introduction(self) -> dict[tuple[int, int], RankIntroduction] | None:
        if self.sender is None:
            return None
        place = get_pp_group().rank_in_group, get_tensor_model_parallel_rank()
        return {place: RankIntroduction(self.sender.address, self._layout)}

    def release_blocks(self, step: SchedulerOutput) -> None:
        """Before anything writes to the step's blocks: some may have changed hands."""
        orders: StepOrders = step.kv_connector_metadata
        if self.sender:
            self.sender.begin_step(orders.prefills, orders.abandoned_tickets)

    def start_loads(self, step: SchedulerOutput) -> None:
        """After new blocks are zeroed."""
        orders: StepOrders = step.kv_connector_metadata
        if self.receiver:
            for load in orders.loads:
                self.receiver.start(load)
            for request_id, reason in orders.cancelled.items():
                self.receiver.cancel(request_id, reason)
            for request_id in orders.withdrawn:
                self.receiver.withdraw(request_id)

    def end_step(self) -> KVConnectorOutput | None:
        """After any drafter has run."""
        if self.sender:
            self.sender.end_step(self._fence)
        side = self.sender or self.receiver
        if not (outcomes := side.take_finished() if side else []):
            return None
        output = KVConnectorOutput(kv_connector_worker_meta=RankOutcomes(outcomes))
        ids = {outcome.request_id for outcome in outcomes}
        if self.sender:
            output.finished_sending = ids
        else:
            # By request: with several cache groups, vLLM cannot map a block back to one.
            output.finished_recving = ids
            output.failed_recving = {one.request_id for one in outcomes if one.failure}
        return output

    def close(self) -> None:
        self._background.close()

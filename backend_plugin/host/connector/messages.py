"""What an engine's scheduler and its own workers tell each other, through vLLM's executor."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from backend_plugin.transfer.channel import Address
from backend_plugin.transfer.layout import RankLayout
from backend_plugin.transfer.outcome import Outcome
from backend_plugin.transfer.outgoing import Prefill
from backend_plugin.transfer.receiver import Load


@dataclass
class RankIntroduction(KVConnectorHandshakeMetadata):
    address: Address
    layout: RankLayout


@dataclass
class StepOrders(KVConnectorMetadata):
    # For a prefill instance.
    prefills: list[Prefill] = field(default_factory=list)
    abandoned_tickets: list[str] = field(default_factory=list)
    # For a decode instance.
    loads: list[Load] = field(default_factory=list)
    cancelled: dict[str, str] = field(default_factory=dict)  # reasons, by request id
    withdrawn: list[str] = field(default_factory=list)  # ids of requests whose client has left


@dataclass
class RankOutcomes(KVConnectorWorkerMetadata):
    outcomes: list[Outcome]

    def aggregate(self, other: "RankOutcomes") -> "RankOutcomes":
        return RankOutcomes(self.outcomes + other.outcomes)

"""Finished transfers, in vLLM's log and its Prometheus metrics."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from backend_plugin.host.connector.config import control_address
from backend_plugin.transfer.outcome import Outcome
from backend_plugin.transfer.tickets import PORT_METRIC

_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


def _failures(data: dict[str, list[float]]) -> int:
    return len(data["bytes"]) - len(data["seconds"]) - len(data.get("cancelled", ()))


@dataclass
class TransferStats(KVConnectorStats):
    """`data` holds lists: `bytes` for every transfer, and `seconds` for those that succeeded.

    `cancelled` has an entry for each that stopped because its request had ended.
    """

    def record(self, outcome: Outcome) -> None:
        self.data.setdefault("bytes", []).append(outcome.bytes)
        self.data.setdefault("seconds", []).extend([] if outcome.failure else [outcome.seconds])
        self.data.setdefault("cancelled", []).extend([1] if outcome.cancelled else [])

    def reset(self) -> None:
        self.data: dict[str, list[float]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "TransferStats") -> "TransferStats":
        keys = self.data.keys() | other.data.keys()
        self.data = {key: self.data.get(key, []) + other.data.get(key, []) for key in keys}
        return self

    def reduce(self) -> dict[str, int | float]:
        sizes, seconds = self.data["bytes"], self.data["seconds"]
        return {
            "Transfers": len(seconds),
            "Failures": _failures(self.data),
            "MiB": round(sum(sizes) / 2**20, 1),
            "Mean wait (ms)": round(fmean(seconds or [0]) * 1e3, 1),
        }


class TransferMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)

        def create(kind: Any, name: str, text: str, **settings: Any) -> dict[int, Any]:
            metric = kind(f"vllm:layerwise_{name}", text, labelnames, **settings)
            return {i: metric.labels(*labels) for i, labels in per_engine_labelvalues.items()}

        self._bytes = create(self._counter_cls, "bytes", "KV bytes sent or received.")
        self._failures = create(self._counter_cls, "failures", "Transfers that a fault ended.")
        self._waits = create(
            self._histogram_cls,
            "wait_seconds",
            "Time until a KV cache had arrived: from the end of prefill on a prefill instance, and "
            "from the allocation of its blocks on a decode instance.",
            buckets=_BUCKETS,
        )
        address, role = control_address(vllm_config), vllm_config.kv_transfer_config.kv_role
        port = self._gauge_cls(
            PORT_METRIC, "The kv_port, for the proxy.", ["role", "host"], multiprocess_mode="max"
        )
        port.labels(role, address.host).set(address.port)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        sizes, seconds = transfer_stats_data["bytes"], transfer_stats_data["seconds"]
        self._bytes[engine_idx].inc(sum(sizes))
        self._failures[engine_idx].inc(_failures(transfer_stats_data))
        for wait in seconds:
            self._waits[engine_idx].observe(wait)

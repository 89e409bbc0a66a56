"""The CPU's recurrent ops. Each allocates its output and makes one call to C++."""

from typing import Any

from torch import Tensor

from backend_plugin.core.ops import Decay
from backend_plugin.devices.reference.recurrent import RecurrentBatch


class CpuRecurrentOps:
    def __init__(self, library: Any) -> None:
        self._causal_conv1d = library.causal_conv1d.default
        self._gated_delta_rule = library.gated_delta_rule.default
        self._general_delta_rule = library.general_delta_rule.default
        self._mamba1_scan = library.mamba1_scan.default
        self._mamba2_scan = library.mamba2_scan.default

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, plan: RecurrentBatch
    ) -> Tensor:
        out = x.new_empty(x.shape)
        self._causal_conv1d(out, x, weight, bias, state, *_requests(plan))
        return out

    def gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        state: Tensor,
        plan: RecurrentBatch,
    ) -> Tensor:
        out = value.new_empty(value.shape)
        self._gated_delta_rule(
            out, query, key, value, dt, beta, decay.rate, decay.dt_bias, state, *_requests(plan)
        )
        return out

    def general_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        beta_scale: float,
        state: Tensor,
        plan: RecurrentBatch,
    ) -> Tensor:
        out = value.new_empty(value.shape)
        rate, dt_bias = (x.expand(dt.shape[1:]).contiguous() for x in (decay.rate, decay.dt_bias))
        self._general_delta_rule(
            out, query, key, value, dt, beta, rate, dt_bias, beta_scale, state, *_requests(plan)
        )
        return out

    def mamba1_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        decay: Decay,
        skip: Tensor,
        state: Tensor,
        plan: RecurrentBatch,
    ) -> Tensor:
        out = x.new_empty(x.shape)
        self._mamba1_scan(
            out, x, b, c, dt, decay.rate, decay.dt_bias, skip, state, *_requests(plan)
        )
        return out

    def mamba2_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        decay: Decay,
        skip: Tensor,
        state: Tensor,
        plan: RecurrentBatch,
    ) -> Tensor:
        out = x.new_empty(x.shape)
        self._mamba2_scan(
            out, x, b, c, dt, decay.rate, decay.dt_bias, skip, state, *_requests(plan)
        )
        return out


def _requests(plan: RecurrentBatch) -> tuple[Tensor, Tensor, Tensor]:
    return plan.query_starts, plan.read_slots, plan.write_slots

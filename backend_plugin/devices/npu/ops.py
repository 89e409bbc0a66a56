"""The Ascend ops, and how those that read a step's plan behave while a graph is captured."""

from collections.abc import Callable

from torch import Tensor

from backend_plugin.core.ops import AttentionOptions, Decay
from backend_plugin.core.plan import DeviceMetadata
from backend_plugin.devices.npu.elementwise import NpuElementwiseOps
from backend_plugin.devices.npu.experts import NpuExpertOps
from backend_plugin.devices.npu.graphs import Capture
from backend_plugin.devices.npu.latent import NpuLatentOps
from backend_plugin.devices.npu.recurrent import NpuRecurrentOps
from backend_plugin.devices.npu.sampling import NpuSamplingOps
from backend_plugin.devices.reference.attention import Cache


class NpuOps(NpuSamplingOps, NpuLatentOps, NpuRecurrentOps, NpuExpertOps, NpuElementwiseOps):
    """Attention takes its lengths as lists, which a graph would freeze, so it stays outside.

    So does a recurrence, unless each request has one token.
    """

    capture: Capture | None = None

    def paged_attention(
        self,
        out: Tensor,
        query: Tensor,
        cache: Cache,
        plan: DeviceMetadata,
        options: AttentionOptions,
    ) -> None:
        attend = super().paged_attention
        if self.capture is None:
            attend(out, query, cache, plan, options)
        else:
            self.capture.leave_out(
                lambda plan, out, query: attend(out, query, cache, plan, options), plan, out, query
            )

    def latent_attention(
        self, query: Tensor, cache: Tensor, plan: DeviceMetadata, scale: float, value_size: int
    ) -> Tensor:
        attend = super().latent_attention
        return self._outside_graphs(
            lambda plan, query: attend(query, cache, plan, scale, value_size),
            plan,
            query[..., :value_size],
            query,
        )

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, plan: DeviceMetadata
    ) -> Tensor:
        convolve = super().causal_conv1d
        return self._recur(lambda plan, x: convolve(x, weight, bias, state, plan), plan, x)

    def gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        state: Tensor,
        plan: DeviceMetadata,
    ) -> Tensor:
        rule = super().gated_delta_rule

        def run(plan: DeviceMetadata, v: Tensor, q: Tensor, k: Tensor, *gates: Tensor) -> Tensor:
            return rule(q, k, v, gates[0], gates[1], decay, state, plan)

        return self._recur(run, plan, value, query, key, dt, beta)

    def mamba2_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        decay: Decay,
        skip: Tensor,
        state: Tensor,
        plan: DeviceMetadata,
    ) -> Tensor:
        scan = super().mamba2_scan
        return self._recur(
            lambda plan, x, b, c, dt: scan(x, b, c, dt, decay, skip, state, plan), plan, x, b, c, dt
        )

    def _recur(self, op: Callable[..., Tensor], plan: DeviceMetadata, *rows: Tensor) -> Tensor:
        """The result has the shape of the first of `rows`."""
        if plan.graph_slots is not None:
            return op(plan, *rows)
        return self._outside_graphs(op, plan, rows[0], *rows)

    def _outside_graphs(
        self, op: Callable[..., Tensor], plan: DeviceMetadata, like: Tensor, *rows: Tensor
    ) -> Tensor:
        if self.capture is None:
            return op(plan, *rows)
        out = like.new_empty(like.shape)
        self.capture.leave_out(
            lambda plan, out, *rows: out.copy_(op(plan, *rows)), plan, out, *rows
        )
        return out

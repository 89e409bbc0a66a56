"""Routing and experts on the vendor's fused ops. Neither waits for the chip."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.ops import Activation, ExpertActivation, Experts, QuantizedExperts, Routing
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.devices.npu.base import takes_plain_path
from backend_plugin.devices.npu.linear import (
    LONGEST_AXIS,
    IntegerMatrix,
    NpuLinearOps,
    has_groups,
    stays_in_floats,
    widen,
)
from backend_plugin.devices.reference.linear import activate_experts

_MOST_EXPERTS = 1024  # on one rank
_MOST_ROUTED = 2048
_GROUP_ALIGNMENT = 32
_COUNTS = 1  # the ops' code for a list that has the number of rows of each expert


@dataclass(frozen=True)
class _Projection:
    weight: Tensor | IntegerMatrix  # as floats, [experts, outputs, inputs]
    bias: Tensor | None


@dataclass(frozen=True)
class _FusedExperts:
    count: int
    up: _Projection
    down: _Projection
    activation: ExpertActivation


class NpuExpertOps(NpuLinearOps):
    def choose_experts(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        obstacle = _routing_obstacle(logits.shape[1], routing) or self.failed("router")
        if takes_plain_path("the router", obstacle) or not len(logits):
            return super().choose_experts(logits, routing)
        is_grouped = routing.kept_groups < routing.groups
        weights, chosen, _ = self.torch_npu.npu_moe_gating_top_k(
            logits.float(),
            routing.choices,
            bias=routing.bias,
            k_group=routing.kept_groups if is_grouped else 1,
            group_count=routing.groups if is_grouped else 1,
            group_select_mode=int(is_grouped and routing.bias is not None),
            norm_type=int(not routing.softmax),
        )
        # The op renormalises sigmoids, and only those.
        if routing.softmax and routing.renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        elif not routing.softmax and not routing.renormalize:
            weights = logits.gather(1, chosen.long()).float().sigmoid()
        return chosen.long(), weights if routing.scale == 1 else weights * routing.scale

    def prepare_experts(self, experts: Experts) -> Any:
        shapes = experts.up.shape[1:], experts.down.shape[1:]
        if takes_plain_path(
            "each expert", self._obstacle(len(experts.up), experts.up.dtype, shapes)
        ):
            return experts
        up, down = (
            _Projection(experts.up, widen(experts.up_bias)),
            _Projection(experts.down, widen(experts.down_bias)),
        )
        return _FusedExperts(len(experts.up), up, down, experts.activation)

    def prepare_quantized_experts(self, experts: QuantizedExperts) -> Any:
        ups, downs = iter(experts.up), iter(experts.down)
        up, down = next(ups), next(downs)
        experts = replace(experts, up=chain([up], ups), down=chain([down], downs))
        if self._obstacle(experts.count, up.dtype, (up.shape, down.shape)):
            return super().prepare_quantized_experts(experts)
        return _FusedExperts(
            experts.count,
            self._stack(up, experts.up, experts.up_bias),
            self._stack(down, experts.down, experts.down_bias),
            experts.activation,
        )

    def mix_experts(self, x: Tensor, prepared: Any, chosen: Tensor, weights: Tensor) -> Tensor:
        if not isinstance(prepared, _FusedExperts):
            return super().mix_experts(x, prepared, chosen, weights)
        return self._mix(x, prepared, chosen, weights, range(prepared.count), prepared.count)

    def mix_expert_share(
        self, x: Tensor, prepared: Any, chosen: Tensor, weights: Tensor, share: range, total: int
    ) -> Tensor:
        if not isinstance(prepared, _FusedExperts) or takes_plain_path(
            "the choice of this rank's experts", self.failed("expert_share")
        ):
            return super().mix_expert_share(x, prepared, chosen, weights, share, total)
        return self._mix(x, prepared, chosen, weights, share, total)

    def _mix(
        self,
        x: Tensor,
        experts: _FusedExperts,
        chosen: Tensor,
        weights: Tensor,
        share: range,
        total: int,
    ) -> Tensor:
        if not len(x):
            return torch.empty_like(x)
        rows, places, counts, _ = self.torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            chosen.int(),
            active_num=chosen.numel(),
            expert_num=total,
            expert_tokens_num_type=_COUNTS,
            expert_tokens_num_flag=True,
            active_expert_range=[share.start, share.stop],
        )
        inner = self._activate(self._project(rows, experts.up, counts), experts.activation)
        out = self._project(inner, experts.down, counts)
        if len(share) < total:
            # A choice of another rank's expert has the place -1, and leaves a row at the end that
            # may hold anything. The last row is then zeroed, and stands for all such choices.
            out[-1].masked_fill_(places.min() < 0, 0)
            places = places % len(out)
        return self.torch_npu.npu_moe_token_unpermute(out, places, probs=weights.to(x.dtype))

    def _project(self, rows: Tensor, projection: _Projection, counts: Tensor) -> Tensor:
        weight, dtype = projection.weight, rows.dtype
        tables = {} if projection.bias is None else {"bias": projection.bias}
        if isinstance(weight, IntegerMatrix) and weight.offsets is None:
            rows, row_scales = self.torch_npu.npu_dynamic_quant(rows)
            tables.update(scale=weight.scales, per_token_scale=row_scales)
        elif isinstance(weight, IntegerMatrix) and weight.offsets is not None:
            tables.update(antiquant_scale=weight.scales, antiquant_offset=weight.offsets)
        return self.torch_npu.npu_grouped_matmul(
            [rows],
            [weight.operand if isinstance(weight, IntegerMatrix) else weight.mT],
            group_list=counts,
            group_list_type=_COUNTS,
            group_type=0,  # the groups divide the rows
            split_item=2,  # the result is one tensor
            output_dtype=dtype,
            **{name: [table] for name, table in tables.items()},
        )[0]

    def _activate(self, x: Tensor, activation: ExpertActivation) -> Tensor:
        if activation <= ExpertActivation.GELU_TANH:
            return self.gated_activation(x, Activation(activation))
        if activation is ExpertActivation.GPT_OSS and not takes_plain_path(
            "gpt-oss's activation", self.failed("clipped_swiglu")
        ):
            return self.torch_npu.npu_clipped_swiglu(x, alpha=1.702, limit=7.0, interleaved=True)
        return activate_experts(x.float(), activation).to(x.dtype)

    def _stack(
        self, first: QuantizedWeight, weights: Iterable[QuantizedWeight], bias: Tensor | None
    ) -> _Projection:
        is_grouped = isinstance(first, IntegerWeight) and not first.levels and has_groups(first)
        obstacle = (
            "8-bit weights in groups" if is_grouped else self.format_obstacle(first, "_experts")
        )
        if stays_in_floats("each expert", obstacle):
            return _Projection(torch.stack([weight.dense() for weight in weights]), widen(bias))
        matrices = [
            # Beside rounded inputs, the op would take only a bias of integers.
            self.integer_matrix(weight, weight.rounds_inputs and bias is None)
            for weight in weights
            if isinstance(weight, IntegerWeight)
        ]
        codes = torch.stack([matrix.codes for matrix in matrices])
        scales = torch.stack([matrix.scales for matrix in matrices])
        offsets = [matrix.offsets for matrix in matrices if matrix.offsets is not None]
        if not offsets and first.dtype == torch.bfloat16:
            scales = scales.bfloat16()  # the op takes no other beside that output
        stacked = IntegerMatrix(
            codes, scales, torch.stack(offsets) if offsets else None, matrices[0].group_size
        )
        return _Projection(stacked, widen(bias))

    def _obstacle(self, count: int, dtype: torch.dtype, shapes: Iterable[torch.Size]) -> str | None:
        if not 1 < count <= _MOST_EXPERTS or max(map(max, shapes)) > LONGEST_AXIS:
            return f"{count} experts of this shape on a rank"
        return self.failed(f"{str(dtype).removeprefix('torch.')}_experts")


def _routing_obstacle(experts: int, routing: Routing) -> str | None:
    groups = routing.groups if routing.kept_groups < routing.groups else 1
    size = experts // groups
    aligned = groups * -(-size // _GROUP_ALIGNMENT) * _GROUP_ALIGNMENT
    if size <= 2 or aligned > _MOST_ROUTED:
        return f"{experts} experts in {groups} groups"
    return None

"""The gated delta rule on torch_npu. Its convolution runs in plain torch, a whole step at once."""

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.log import warn_once
from backend_plugin.core.ops import Decay
from backend_plugin.core.plan import DeviceMetadata, StatePlan, StepPlan
from backend_plugin.devices.npu.base import VendorOps, takes_plain_path
from backend_plugin.devices.npu.recurrent_metadata import (
    MOST_RECURRENT_TOKENS,
    DeltaCall,
    RecurrentMetadata,
)
from backend_plugin.devices.npu.stack import FLOAT32_PREFILL_STATE
from backend_plugin.devices.npu.trials import DELTA_HEAD_SIZE
from backend_plugin.devices.reference.recurrent import RecurrentBatch, unit_length

_MOST_HEADS = 256
_LARGEST_HEAD = 512
_MOST_CHUNKED_HEADS = 64


class NpuRecurrentOps(VendorOps):
    def plan_recurrence(self, step: StepPlan, group: StatePlan) -> DeviceMetadata:
        return RecurrentMetadata(step, group, self.device)

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, plan: DeviceMetadata
    ) -> Tensor:
        """In plain torch, because the vendor's op supports only one kind of chip and width 3."""
        inputs, windows = torch.cat([plan.read(state).flatten(0, 1), x]), plan.windows(len(weight))
        total = inputs[windows[0]].float() * weight[0]
        for tap in range(1, len(weight)):
            total += inputs[windows[tap]].float() * weight[tap]
        tokens, slots = plan.writes
        state[slots] = inputs[windows[1:, tokens].T]
        return functional.silu(total if bias is None else total + bias).to(x.dtype)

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
        if takes_plain_path("the gated delta rule", self._delta_obstacle(key, value)):
            return super().gated_delta_rule(
                query, key, value, dt, beta, decay, state, self._plain_batch(plan)
            )
        inputs = {
            "query": unit_length(query).to(value.dtype),
            "key": unit_length(key).to(value.dtype),
            "value": value,
            "beta": beta.float().sigmoid().to(value.dtype),
            "g": decay.rate * functional.softplus(dt.float() + decay.dt_bias),
        }
        # The ops work on a copy of the states, because they need them transposed and in bfloat16,
        # and because they write a state for every token while the step keeps only some.
        current, out = plan.read(state).mT, value.new_empty(value.shape)
        calls = plan.delta_calls(self._may_chunk(key, value))
        for call in calls:
            pieces = {name: tensor[call.tokens] for name, tensor in inputs.items()}
            out[call.tokens], states = self._advance(call, pieces, current[call.requests])
            state[call.slots] = states[call.kept].mT.float()
            if call is not calls[-1]:
                current[call.requests] = states[call.lasts].float()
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
        plan: DeviceMetadata,
    ) -> Tensor:
        takes_plain_path("Mamba2's scan", "a torch_npu that has no op for it")
        return super().mamba2_scan(x, b, c, dt, decay, skip, state, self._plain_batch(plan))

    def _advance(
        self, call: DeltaCall, inputs: dict[str, Tensor], initial: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Make one call, and return its outputs and the states that it yields."""
        arguments = {
            **{name: tensor.contiguous() for name, tensor in inputs.items()},
            "actual_seq_lengths": call.lengths,
            "scale": inputs["key"].shape[2] ** -0.5,
        }
        if not (call.chunked and gate_is_open(FLOAT32_PREFILL_STATE.name)):
            initial = initial.bfloat16()
        if call.chunked:
            return self.torch_npu.npu_chunk_gated_delta_rule(
                initial_state=initial.contiguous(), **arguments
            )
        states = initial.new_empty(len(call.rows), *initial.shape[1:])
        states[call.firsts] = initial
        out = self.torch_npu.npu_recurrent_gated_delta_rule(
            state=states, ssm_state_indices=call.rows, **arguments
        )
        return out, states

    def _plain_batch(self, plan: RecurrentMetadata) -> RecurrentBatch:
        if plan.plain is None:
            plan.plain = super().plan_recurrence(plan.step, plan.group)
        return plan.plain

    def _delta_obstacle(self, key: Tensor, value: Tensor) -> str | None:
        if value.dtype != torch.bfloat16:
            return f"the dtype {value.dtype}"
        if value.shape[1] > _MOST_HEADS or max(key.shape[2], value.shape[2]) > _LARGEST_HEAD:
            return f"{value.shape[1]} heads of {key.shape[2]} by {value.shape[2]}"
        return None if self.support.recurrent_delta else "a CANN that has no op for it"

    def _may_chunk(self, key: Tensor, value: Tensor) -> bool:
        heads, sizes = value.shape[1], (key.shape[2], value.shape[2])
        if not self.support.chunked_delta:
            obstacle = "this CANN's chunked op is absent, or limited to weak decay"
        elif heads > _MOST_CHUNKED_HEADS or set(sizes) != {DELTA_HEAD_SIZE}:
            obstacle = f"the chunked op does not take {heads} heads of {sizes[0]} by {sizes[1]}"
        else:
            return True
        warn_once(
            f"On Ascend, the gated delta rule reads prompts {MOST_RECURRENT_TOKENS} tokens at a "
            f"time, which is slower, because {obstacle}."
        )
        return False

"""The recurrent ops. A state is float32 from each token to the next.

The vendor documents its token-by-token op only for a bfloat16 state, in which a slow head's small
updates are rounded away. That op is used only where it passes a trial on a float32 state.
"""

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.ops import Decay
from backend_plugin.core.plan import DeviceMetadata, StatePlan, StepPlan
from backend_plugin.devices.npu.base import VendorOps, takes_plain_path
from backend_plugin.devices.npu.recurrent_metadata import RecurrentMetadata, Round
from backend_plugin.devices.npu.stack import FLOAT32_PREFILL_STATE
from backend_plugin.devices.reference.recurrent import unit_length
from backend_plugin.devices.reference.scans import Tokens, advance, scan_in_chunks

CHUNKED_HEAD_SIZE = 128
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
        if plan.fits_graphs:
            reads, writes = plan.decode_slots
            window = torch.cat([state.index_select(0, reads), x[:, None]], 1)
            state.index_copy_(0, writes, window[:, 1:])
            total = (window.float() * weight).sum(1)
        else:
            inputs = torch.cat([plan.read(state).flatten(0, 1), x])
            windows, taps = plan.windows(len(weight)), weight.float()
            total = inputs[windows[0]] * taps[0]
            for tap in range(1, len(weight)):
                total.addcmul_(inputs[windows[tap]].float(), taps[tap])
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
        query, key = unit_length(torch.stack([query, key]))
        log_decay = decay.rate * functional.softplus(dt.float() + decay.dt_bias)
        tokens = Tokens(query, key, value, log_decay[..., None], beta.float().sigmoid()[..., None])
        return self._scan(tokens, key.shape[2] ** -0.5, state, plan).to(value.dtype)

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
        steps = functional.softplus(dt.float() + decay.dt_bias)[..., None]
        tokens = Tokens(c.float(), b.float(), x * steps, decay.rate[:, None] * steps, None)
        return (self._scan(tokens, 1.0, state, plan) + skip[:, None] * x).to(x.dtype)

    def _scan(self, tokens: Tokens, scale: float, state: Tensor, plan: RecurrentMetadata) -> Tensor:
        """The queries and keys have one head for each group, and `scale` applies to the queries."""
        if plan.fits_graphs:
            reads, writes = plan.decode_slots
            out, states = self._advance_one(tokens, scale, state.index_select(0, reads))
            state.index_copy_(0, writes, states)
            return out
        current, out = plan.read(state), state.new_empty(tokens.value.shape)
        for one in plan.rounds:
            own, initial = _select(tokens, one.tokens), current.index_select(0, one.requests)
            outputs, states = (
                self._advance_chunks(own, scale, initial, one)
                if one.chunked
                else self._advance_one(own, scale, initial)
            )
            out[one.tokens], state[one.slots] = outputs.float(), states[one.kept]
            if one is not plan.rounds[-1]:
                current[one.requests] = states
        return out

    def _advance_one(self, tokens: Tokens, scale: float, states: Tensor) -> tuple[Tensor, Tensor]:
        heads, sizes = states.shape[1], states.shape[2:]
        fits = heads <= _MOST_HEADS and max(sizes) <= _LARGEST_HEAD
        if self._is_plain(tokens, "each token of the gated delta rule", fits, "recurrent_delta"):
            return advance(_per_head(tokens, scale), states)
        states, rows = states.mT.contiguous(), len(states)
        out = self.torch_npu.npu_recurrent_gated_delta_rule(
            state=states,
            ssm_state_indices=torch.arange(rows, dtype=torch.int32, device=self.device),
            actual_seq_lengths=torch.ones(rows, dtype=torch.int32, device=self.device),
            scale=scale,
            **_vendor_arguments(tokens),
        )
        return out, states.mT

    def _advance_chunks(
        self, tokens: Tokens, scale: float, states: Tensor, one: Round
    ) -> tuple[Tensor, Tensor]:
        fits = states.shape[1] <= _MOST_CHUNKED_HEADS and {*states.shape[2:]} == {CHUNKED_HEAD_SIZE}
        if self._is_plain(tokens, "a prompt's gated delta rule", fits, "chunked_delta"):
            wide, start, results = _per_head(tokens, scale), 0, []
            for count, memory in zip(one.counts, states, strict=True):
                results.append(scan_in_chunks(_select(wide, slice(start, start + count)), memory))
                start += count
            outputs, finals = zip(*results, strict=True)
            return torch.cat(outputs), torch.stack(finals)
        states = states if gate_is_open(FLOAT32_PREFILL_STATE.name) else states.bfloat16()
        out, final = self.torch_npu.npu_chunk_gated_delta_rule(
            initial_state=states.mT.contiguous(),
            actual_seq_lengths=one.lengths,
            scale=scale,
            **_vendor_arguments(tokens),
        )
        return out, final.mT.float()

    def _is_plain(self, tokens: Tokens, subject: str, fits: bool, trial: str) -> bool:
        if tokens.strength is None:
            return True
        (_, heads, size), dtype = tokens.value.shape, tokens.value.dtype
        obstacle = None if fits else f"{heads} heads of {tokens.key.shape[2]} by {size}"
        if dtype != torch.bfloat16:
            obstacle = f"the dtype {dtype}"
        return takes_plain_path(subject, obstacle or self.failed(trial))


def _select(tokens: Tokens, rows: Tensor | slice) -> Tokens:
    return tokens.map(lambda x: x[rows])


def _per_head(tokens: Tokens, scale: float) -> Tokens:
    """The float32 form of the plain scans, in which every head has its own query and key."""
    repeats = tokens.value.shape[1] // tokens.key.shape[1]
    query, key = (
        x[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2)
        for x in (tokens.query * scale, tokens.key)
    )
    return Tokens(query, key, tokens.value.float(), tokens.log_decay, tokens.strength)


def _vendor_arguments(tokens: Tokens) -> dict[str, Tensor]:
    assert tokens.strength is not None
    return {
        "query": tokens.query.bfloat16().contiguous(),
        "key": tokens.key.bfloat16().contiguous(),
        "value": tokens.value.contiguous(),
        "beta": tokens.strength[..., 0].bfloat16(),
        "g": tokens.log_decay[..., 0].contiguous(),
    }

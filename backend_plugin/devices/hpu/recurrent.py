"""The recurrent ops in static shapes: a prefill runs in chunks, and a decode token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.ops import Decay
from backend_plugin.core.plan import NO_SLOT, DeviceMetadata, StatePlan, StepPlan
from backend_plugin.devices.hpu.pieces import Piece, pieces_of, upload
from backend_plugin.devices.reference.recurrent import unit_length
from backend_plugin.devices.reference.scans import Tokens, advance, scan_in_chunks
from backend_plugin.runner.padding import SPARE_BLOCK, PaddedStep, join, pad


@dataclass(frozen=True)
class ScanMetadata:
    """A piece's grid of [requests, width], and the cells whose state is written."""

    tokens: slice
    in_chunks: bool  # a chunked scan, which writes only the state after the last token
    ends: tuple[int, ...]  # for any other scan, where each column's writes end in `write_slots`
    read_ahead: tuple[tuple[Tensor, Tensor], ...]  # states, each with its rows at `read_slots`
    grid: Tensor  # `Piece` describes these three
    real: Tensor
    cells: Tensor
    read_slots: Tensor  # [requests]
    fresh: Tensor  # [requests]: those that start from zeros
    write_requests: Tensor
    write_columns: Tensor
    write_slots: Tensor

    def to_grid(self, x: Tensor) -> Tensor:
        """Arrange token rows in the grid. Padding cells are zero, which leaves a state as is."""
        cells = x[self.tokens].index_select(0, self.grid.flatten())
        return _zero_where(cells, ~self.real.flatten()).unflatten(0, self.grid.shape)

    def from_grid(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.cells)

    def read(self, state: Tensor) -> Tensor:
        for source, rows in self.read_ahead:
            if source is state:
                return _zero_where(rows, self.fresh)
        return _zero_where(state.index_select(0, self.read_slots), self.fresh)


@dataclass(frozen=True)
class RecurrentMetadata:
    pieces: tuple[ScanMetadata, ...]

    def after_reading(self, states: Sequence[Tensor]) -> "RecurrentMetadata":
        """The metadata for one layer of a padded pass, with the rows of its states already read.

        Intel's compiler writes a tensor in place only if the graph has no other use for its old
        values. A graph that both read and wrote a state would copy every request's.
        """
        (piece,) = self.pieces
        rows = tuple((state, state.index_select(0, piece.read_slots)) for state in states)
        return RecurrentMetadata((replace(piece, read_ahead=rows),))


def _zero_where(x: Tensor, rows: Tensor) -> Tensor:
    return x.masked_fill(rows.view(-1, *[1] * (x.dim() - 1)), 0)


def _plan_scan(piece: Piece, group: StatePlan, padded: bool, device: torch.device) -> ScanMetadata:
    grid, real = piece.grid, piece.real
    reads = pad(group.read_slots[piece.requests], piece.shape.requests, NO_SLOT)
    slots = np.where(real, group.write_slots[piece.tokens][grid], NO_SLOT)
    written = slots != NO_SLOT
    in_chunks = piece.shape.long and np.flatnonzero(written).tolist() == [piece.counts[0] - 1]
    if padded and not in_chunks:
        # The number of writes must not vary, so cells with nothing to keep write the spare block.
        slots, written = np.where(written, slots, SPARE_BLOCK), np.ones_like(written)
    columns, requests = np.nonzero(written.T)
    ends = () if in_chunks else tuple(written.sum(0).cumsum().tolist())
    fresh = reads == NO_SLOT
    arrays = (grid, real, piece.cells, np.where(fresh, SPARE_BLOCK, reads), fresh)
    writes = (requests, columns, slots[requests, columns])
    return ScanMetadata(
        piece.tokens, in_chunks, ends, (), *(upload(x, device) for x in (*arrays, *writes))
    )


class RecurrentOps:
    device: torch.device

    def plan_recurrence(self, step: StepPlan, group: StatePlan) -> DeviceMetadata:
        padded = isinstance(step, PaddedStep)
        scans = (_plan_scan(piece, group, padded, self.device) for piece in pieces_of(step))
        return RecurrentMetadata(tuple(scans))

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, plan: DeviceMetadata
    ) -> Tensor:
        total = join([_convolve(x, weight, state, piece) for piece in plan.pieces])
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
        heads = value.shape[1]
        tokens = Tokens(
            _per_head(unit_length(query), heads) * query.shape[2] ** -0.5,
            _per_head(unit_length(key), heads),
            value.float(),
            (decay.rate * functional.softplus(dt.float() + decay.dt_bias))[..., None],
            beta.float().sigmoid()[..., None],
        )
        return join([_scan(tokens, state, piece) for piece in plan.pieces]).to(value.dtype)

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
        steps = functional.softplus(dt.float() + decay.dt_bias)[..., None]
        readers, writers = (_per_head(part.float(), x.shape[1]) for part in (c, b))
        tokens = Tokens(readers, writers, x * steps, decay.rate[:, None] * steps, None)
        scanned = join([_scan(tokens, state, piece) for piece in plan.pieces])
        return (scanned + skip[:, None] * x).to(x.dtype)


def _per_head(x: Tensor, heads: int) -> Tensor:
    """Repeat each group for its heads, without `repeat_interleave` and its dynamic shape."""
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)


def _convolve(x: Tensor, weight: Tensor, state: Tensor, plan: ScanMetadata) -> Tensor:
    history, width = torch.cat([plan.read(state), plan.to_grid(x)], 1), plan.grid.shape[1]
    total = history[:, :width].float() * weight[0]
    for tap in range(1, len(weight)):
        total = total + history[:, tap : tap + width].float() * weight[tap]
    oldest = plan.write_requests * history.shape[1] + plan.write_columns + 1
    rows = oldest[:, None] + torch.arange(len(weight) - 1, device=x.device)
    latest = history.flatten(0, 1).index_select(0, rows.flatten())
    state.index_copy_(0, plan.write_slots, latest.unflatten(0, rows.shape))
    return plan.from_grid(total)


def _scan(tokens: Tokens, state: Tensor, plan: ScanMetadata) -> Tensor:
    grid, memory = tokens.map(plan.to_grid), plan.read(state)
    if plan.in_chunks:
        out, last = scan_in_chunks(grid.at(0, 0), memory[0])
        state.index_copy_(0, plan.write_slots, last[None])
        return plan.from_grid(out[None])
    outputs, kept, start = [], [], 0
    for column, end in enumerate(plan.ends):
        out, memory = advance(grid.at(1, column), memory)
        outputs.append(out)
        kept.append(memory.index_select(0, plan.write_requests[start:end]))
        start = end
    state.index_copy_(0, plan.write_slots, join(kept))
    return plan.from_grid(torch.stack(outputs, 1))

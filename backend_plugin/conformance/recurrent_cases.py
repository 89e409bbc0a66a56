"""The recurrent ops: their outputs, the states that they keep, and those that they must leave."""

from collections.abc import Iterator, Sequence
from functools import partial

from backend_plugin.conformance.case import Case, Results, against_reference
from backend_plugin.conformance.recurrence import RECURRENT_OPS, Piece, RecurrentLayer
from backend_plugin.conformance.rig import Rig, random_tensor
from backend_plugin.core.plan import NO_SLOT, Phase

# Slot 0 belongs to no request, so a device may send its padding there.
_SLOTS = 10
_PREFILL = Piece(0, 70, NO_SLOT, {69: 3}, Phase.PREFILL)
_DECODE = Piece(70, 71, 5, {70: 5}, Phase.DECODE)
_VERIFY = Piece(71, 75, 6, {71: 6, 72: 9, 73: 7, 74: 8}, Phase.VERIFY)
_STEPS = {
    "prefill": [_PREFILL, Piece(0, 2, NO_SLOT, {1: 1}, Phase.PREFILL)],
    "decode": [_DECODE, Piece(20, 21, 2, {20: 1}, Phase.DECODE)],
    "verify": [_VERIFY, Piece(30, 32, 2, {30: 1, 31: 2}, Phase.VERIFY)],
    # Two requests hit one prefix.
    "mixed": [_DECODE, Piece(16, 35, 4, {34: 2}), _PREFILL, Piece(40, 42, 4, {41: 1}), _VERIFY],
}


def recurrent_cases(ops: Sequence[str] = RECURRENT_OPS) -> Iterator[Case]:
    for op in ops:
        for name, pieces in _STEPS.items():
            yield against_reference(op, name, partial(_advance, op, pieces))


def _advance(op: str, pieces: Sequence[Piece], rig: Rig) -> Results:
    # The head sizes of Qwen3-Next and of Mamba2. Only the latter's convolution has a bias.
    layer = RecurrentLayer(
        op,
        max(piece.stop for piece in pieces),
        rig.dtype,
        key_size=128,
        value_size=64 if op == "mamba2_scan" else 128,
        biased=len(pieces) > 2,
        decays_by_row=pieces[0] is not _VERIFY,
    )
    shape, dtype = layer.state_form()
    state = rig.blocks(_SLOTS, shape, dtype)
    state.copy_(rig.place(random_tensor(_SLOTS, *shape, dtype=dtype, seed=2, scale=0.2)))
    outputs = layer.step(rig.ops, state, pieces)
    results = {f"request {index}'s output": out for index, out in enumerate(outputs)}
    return results | {f"slot {slot}": state[slot] for slot in range(1, _SLOTS)}

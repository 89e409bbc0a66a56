"""The conformance suite's recurrent problems, on bare ops and states that start as NaN."""

import math

import torch

from backend_plugin.conformance import recurrence
from backend_plugin.conformance.recurrence import RECURRENT_OPS, Piece
from tests.support.numerics import random_tensor

__all__ = ["RECURRENT_OPS", "Piece", "RecurrentLayer"]


class RecurrentLayer(recurrence.RecurrentLayer):
    def new_state(self, slots, filled=()):
        """Slots lie apart, as in a shared page. All but the `filled` ones hold NaN."""
        shape, dtype = self.state_form()
        pages = torch.full((slots, math.prod(shape) + 5), math.nan, dtype=dtype)
        state = pages[:, 3:-2].unflatten(1, shape)
        for slot in filled:
            state[slot] = random_tensor(*shape, dtype=dtype, seed=slot)
        return state

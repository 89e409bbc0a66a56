"""The operations that a device provides for sampling."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# The bound on a penalised logit. It is still finite in float32 after the lowest temperature, 1e-5.
LARGEST_LOGIT = 1e33


class Draw(NamedTuple):
    """How one row's token is chosen. Min-p, top-k and top-p apply in that order.

    A token that ties with one that is kept is kept too.
    """

    temperature: float = 0.0  # 0 takes the likeliest token, and the lowest id among equals
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    # From 0 to 1. The token is the first, by id, whose cumulative probability exceeds it.
    uniform: float = 0.0


class Penalties(NamedTuple):
    """What one row's earlier tokens lose. Neither revives a token whose logit is minus infinity."""

    # [tokens, 2]: each distinct token, and how often the output has it. That is 0 for a token that
    # only the prompt has.
    seen: NDArray[np.int32]
    repetition: float  # divides a positive logit, and multiplies a negative one
    frequency: float  # is subtracted for each time that the output has the token
    presence: float  # is subtracted if the output has it at all


class SamplingOps(Protocol):
    """A part of `Ops`. `logits` is float32 [rows, vocabulary], and each mapping's keys are rows.

    On a device with static shapes, the logits are in CPU memory.
    """

    def mask_logits(self, logits: Tensor, bitmasks: Mapping[int, NDArray[np.int32]]) -> None:
        """Keep token t only if bit t % 32 of word t // 32 is set. Others get minus infinity."""

    def penalise_logits(self, logits: Tensor, penalties: Mapping[int, Penalties]) -> None: ...

    def choose_tokens(
        self, logits: Tensor, draws: Sequence[Draw], keep_processed: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return each row's token, as int64, and its highest logit, which is NaN if any is.

        With `keep_processed`, the temperature and the truncation are also applied to `logits`.
        """

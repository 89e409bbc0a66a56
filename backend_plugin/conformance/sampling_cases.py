"""The ops of sampling. Their logits are float32 in any model."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from backend_plugin.conformance.case import Case, Results, against_reference
from backend_plugin.conformance.rig import Rig, random_tensor
from backend_plugin.core.sampling import Draw, Penalties

_ROWS, _VOCABULARY = 6, 1000
_BANNED = -100.0  # in place of minus infinity, of which no relative error can be taken


def sampling_cases() -> Iterator[Case]:
    yield against_reference("mask_logits", "two of six rows", _mask)
    yield against_reference("penalise_logits", "all three penalties", _penalise)
    draws = {
        "greedy": Draw(),
        "temperature": Draw(0.7),
        "top-p": Draw(0.9, top_p=0.7),
        "top-k above the vocabulary": Draw(1.0, top_k=2000, top_p=0.7),
        "min-p, top-k and top-p": Draw(1.3, top_k=40, top_p=0.8, min_p=0.01),
    }
    for name, draw in draws.items():
        yield against_reference("choose_tokens", name, partial(_choose, draw))


def _logits(rig: Rig) -> Tensor:
    logits = random_tensor(_ROWS, _VOCABULARY, dtype=torch.float32, scale=3)
    return logits if rig.device.capabilities.static_shapes else rig.place(logits)


def _mask(rig: Rig) -> Results:
    logits, words = _logits(rig), np.arange(-16, 16, dtype=np.int32) * 123456789
    rig.ops.mask_logits(logits, {4: words, 1: ~words})
    return {"the logits": logits.clamp(min=_BANNED)}


def _penalise(rig: Rig) -> Results:
    logits, seen = _logits(rig), np.array([(999 - 7 * n, n % 4) for n in range(40)], np.int32)
    penalties = {5: Penalties(seen, 2.0, 0.5, 1.5), 2: Penalties(seen[:9], 1.0, -1.0, 0.0)}
    rig.ops.penalise_logits(logits, penalties)
    return {"the logits": logits}


def _choose(draw: Draw, rig: Rig) -> Results:
    logits, draws = _logits(rig), [draw._replace(uniform=row / _ROWS) for row in range(_ROWS)]
    tokens, best = rig.ops.choose_tokens(logits, draws, keep_processed=True)
    return {
        "the tokens, one-hot": torch.eye(_VOCABULARY)[tokens.cpu()],
        "the highest logits": best,
        "the processed logits": logits.clamp(min=_BANNED),
    }

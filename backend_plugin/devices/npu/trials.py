"""Tries the ops that some CANN builds lack, or on which the vendor's sources disagree.

Each trial is a tiny call with a known answer. An op that fails its trial is not used.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.log import logger
from backend_plugin.core.masks import compressed_mask
from backend_plugin.devices.npu import vendor

KERNEL_BLOCK = 128  # the one block size that all of the attention ops' rules allow
DELTA_HEAD_SIZE = 128

# The documentation promises only 128 for a paged cache. Newer runtimes list the others too.
_FUSED_HEAD_SIZES = (64, 128, 192)
# The documentation counts `pre_tokens` without the query's own token, and says that a step of
# single tokens ignores it. Other users of the op differ on both.
_WINDOW = 3
# One edition of the documentation keeps the log decay within [-1, 0]. Real models go far below.
_STRONG_DECAY = -30.0


@dataclass(frozen=True)
class Support:
    scatter_write: bool
    atb: bool  # the ops of the separate NNAL package
    fused_head_sizes: tuple[int, ...]
    fused_window: bool
    recurrent_delta: bool
    chunked_delta: bool


def try_ops(device: torch.device) -> Support:
    def passes(trial: Callable[[torch.device], bool], name: str) -> bool:
        try:
            return trial(device)
        except (RuntimeError, OSError) as error:
            logger.info("This CANN does not run %s: %s", name, str(error).partition("\n")[0])
            return False

    sizes: tuple[int, ...] = ()
    if gate_is_open("compressed_splitfuse_mask"):
        sizes = tuple(
            size
            for size in _FUSED_HEAD_SIZES
            if passes(partial(_attends, size=size), f"fused attention with a head size of {size}")
        )
    return Support(
        scatter_write=passes(_scatters, "npu_scatter_pa_kv_cache"),
        atb=passes(_has_atb, "the ATB ops of the NNAL package"),
        fused_head_sizes=sizes,
        fused_window=bool(sizes)
        and passes(partial(_keeps_window, size=sizes[0]), "fused attention with a window"),
        recurrent_delta=passes(_recurs, "npu_recurrent_gated_delta_rule"),
        chunked_delta=passes(_chunks, "npu_chunk_gated_delta_rule"),
    )


def window_arguments(window: int) -> dict[str, int]:
    """For fused attention. Both modes align a request's last query with its last key."""
    if window:
        return {"sparse_mode": 4, "pre_tokens": window - 1, "next_tokens": 0}
    return {"sparse_mode": 3}


def _scatters(device: torch.device) -> bool:
    return _writes(partial(vendor.load().npu_scatter_pa_kv_cache, cache_mode="Norm"), device)


def _has_atb(device: torch.device) -> bool:
    return _writes(vendor.load()._npu_reshape_and_cache, device)


def _writes(write: Callable[..., None], device: torch.device) -> bool:
    row = torch.ones(1, 2, 128, dtype=torch.bfloat16, device=device)
    keys, values = (row.new_zeros(1, KERNEL_BLOCK, 2, 128) for _ in range(2))
    write(row, 2 * row, keys, values, _int32([5], device))
    return _all_near(keys[0, 5], 1) and _all_near(values[0, 5], 2)


def _keeps_window(device: torch.device, size: int) -> bool:
    return all(_attends(device, size, _WINDOW, queries) for queries in (1, 2))


def _attends(device: torch.device, size: int, window: int = 0, queries: int = 2) -> bool:
    """Try fused attention on equal scores and on values that equal their positions.

    Each query must then get the mean of the positions that it may see.
    """
    length, positions = 9, torch.arange(KERNEL_BLOCK, device=device).to(torch.bfloat16)
    values = positions[None, :, None].repeat(1, 1, size)
    out, _ = vendor.load().npu_fused_infer_attention_score(
        values.new_zeros(queries, 2, size),
        torch.zeros_like(values),
        values,
        atten_mask=compressed_mask(torch.int8, device),
        actual_seq_lengths=[queries],
        actual_seq_lengths_kv=[length],
        block_table=_int32([0], device)[None],
        block_size=KERNEL_BLOCK,
        num_heads=2,
        num_key_value_heads=1,
        input_layout="TND",
        **window_arguments(window),
    )
    return all(
        _all_near(row, last - ((window or last + 1) - 1) / 2)
        for last, row in enumerate(out, length - queries)
    )


def _recurs(device: torch.device) -> bool:
    unit, state, arguments, expected = _delta_problem(device, tokens=2)
    out = vendor.load().npu_recurrent_gated_delta_rule(
        unit,
        unit,
        unit,
        state.repeat(2, 1, 1, 1),
        ssm_state_indices=_int32([0, 1], device),
        **arguments,
    )
    return _all_near(out, expected)


def _chunks(device: torch.device) -> bool:
    unit, state, arguments, expected = _delta_problem(device, tokens=100)
    out, _ = vendor.load().npu_chunk_gated_delta_rule(
        unit, unit, unit, initial_state=state, **arguments
    )
    return _all_near(out, expected)


def _delta_problem(
    device: torch.device, tokens: int
) -> tuple[Tensor, Tensor, dict[str, object], float]:
    """A decay so strong that each output is just that token's value times its beta."""
    size, element = DELTA_HEAD_SIZE, 1 / math.sqrt(DELTA_HEAD_SIZE)
    unit = torch.full((tokens, 1, size), element, dtype=torch.bfloat16, device=device)
    arguments = {
        "beta": unit.new_full((tokens, 1), 0.5),
        "g": torch.full((tokens, 1), _STRONG_DECAY, dtype=torch.float32, device=device),
        "actual_seq_lengths": _int32([tokens], device),
        "scale": 1.0,
    }
    return unit, unit.new_ones(1, 1, size, size), arguments, element / 2


def _int32(values: list[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _all_near(actual: Tensor, expected: float) -> bool:
    return bool(((actual.cpu().float() / expected - 1).abs() < 0.03).all())

"""Trials of the attention and recurrent ops, on problems whose answers have a closed form."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from backend_plugin.core.masks import compressed_mask
from backend_plugin.devices.npu import vendor
from backend_plugin.devices.npu.attention import FUSED_HEAD_SIZES, SINK_HEAD_SIZES, window_arguments
from backend_plugin.devices.npu.base import KERNEL_BLOCK
from backend_plugin.devices.npu.latent import LATENT_SIZES, SHORT_QUERY
from backend_plugin.devices.npu.recurrent import CHUNKED_HEAD_SIZE

# The documentation counts `pre_tokens` without the query's own token, and says that a step of
# single tokens ignores it. Other users of the op differ on both.
_WINDOW = 3
# One edition of the documentation keeps the log decay within [-1, 0]. Real models go far below.
_STRONG_DECAY = -30.0


def trials(has_fused_attention: bool) -> dict[str, Callable[[torch.device], bool]]:
    fused: dict[str, Callable[[torch.device], bool]] = {
        **{f"head_{size}": partial(_attends, size=size) for size in FUSED_HEAD_SIZES},
        "fused_window": _keeps_window,
        **{f"sinks_{size}": partial(_sinks, size=size) for size in SINK_HEAD_SIZES},
        "latent_decode": partial(_attends_to_latents, queries=2),
        "latent_prompts": partial(_attends_to_latents, queries=3 * SHORT_QUERY),
    }
    return {
        "scatter_write": _scatters,
        "atb": _has_atb,
        **(fused if has_fused_attention else {}),
        "recurrent_delta": _recurs,
        "chunked_delta": _chunks,
    }


def _scatters(device: torch.device) -> bool:
    return _writes(partial(vendor.load().npu_scatter_pa_kv_cache, cache_mode="Norm"), device)


def _has_atb(device: torch.device) -> bool:
    return _writes(vendor.load()._npu_reshape_and_cache, device)


def _writes(write: Callable[..., None], device: torch.device) -> bool:
    row = torch.ones(1, 2, 128, dtype=torch.bfloat16, device=device)
    keys, values = (row.new_zeros(1, KERNEL_BLOCK, 2, 128) for _ in range(2))
    write(row, 2 * row, keys, values, _int32([5], device))
    return _all_near(keys[0, 5], 1) and _all_near(values[0, 5], 2)


def _keeps_window(device: torch.device) -> bool:
    return all(_attends(device, 128, _WINDOW, queries) for queries in (1, 2))


def _one_block(device: torch.device) -> dict[str, object]:
    """The arguments for causal attention over a cache of one block, with one KV head."""
    return {
        "atten_mask": compressed_mask(torch.int8, device),
        "block_table": _int32([0], device)[None],
        "block_size": KERNEL_BLOCK,
        "num_key_value_heads": 1,
        "input_layout": "TND",
    }


def _attends(device: torch.device, size: int, window: int = 0, queries: int = 2) -> bool:
    """Try fused attention on equal scores and on values that equal their positions.

    Each query must then get the mean of the positions that it may see.
    """
    length, values = 9, _positions(device, size)
    out, _ = vendor.load().npu_fused_infer_attention_score(
        values.new_zeros(queries, 2, size),
        torch.zeros_like(values),
        values,
        actual_seq_lengths=[queries],
        actual_seq_lengths_kv=[length],
        num_heads=2,
        **_one_block(device),
        **window_arguments(window),
    )
    return all(
        _all_near(row, last - ((window or last + 1) - 1) / 2)
        for last, row in enumerate(out, length - queries)
    )


def _sinks(device: torch.device, size: int) -> bool:
    """The sink takes the share of two keys."""
    length, values, results = 9, _positions(device, size), []
    for window, queries in ((0, 2), (_WINDOW, 2), (_WINDOW, 1)):
        out, _ = vendor.load().npu_fused_infer_attention_score_v2(
            values.new_zeros(queries, 2, size),
            torch.zeros_like(values),
            values,
            learnable_sink=values.new_full([2], math.log(2)),
            atten_mask=compressed_mask(torch.int8, device),
            actual_seq_qlen=[queries],
            actual_seq_kvlen=[length],
            block_table=_int32([0], device)[None],
            block_size=KERNEL_BLOCK,
            num_query_heads=2,
            num_key_value_heads=1,
            input_layout="TND",
            **window_arguments(window),
        )
        seen = range(length)[-window:]
        results.append(_all_near(out[-1], sum(seen) / (len(seen) + 2)))
    return all(results)


def _attends_to_latents(device: torch.device, queries: int) -> bool:
    """The rotary part alone hides the first four keys."""
    (size, rotary_size), length = LATENT_SIZES, queries + 7
    latents = _positions(device, size)
    out, _ = vendor.load().npu_fused_infer_attention_score(
        latents.new_zeros(queries, 2, size),
        latents,
        latents,
        query_rope=latents.new_ones(queries, 2, rotary_size),
        key_rope=-(_positions(device, rotary_size) < 4).to(latents.dtype),
        actual_seq_lengths=[queries],
        actual_seq_lengths_kv=[length],
        num_heads=2,
        **_one_block(device),
        sparse_mode=3,
    )
    return all(_all_near(row, (4 + last) / 2) for last, row in enumerate(out.cpu(), 7))


def _positions(device: torch.device, size: int) -> Tensor:
    """A cache of one block, whose every row holds its own position."""
    return torch.arange(KERNEL_BLOCK, device=device).bfloat16()[None, :, None].repeat(1, 1, size)


def _recurs(device: torch.device) -> bool:
    """With no update, the state must keep a decay that bfloat16 would round away."""
    unit, state, arguments, expected = _delta_problem(device, tokens=1)
    recur = partial(
        vendor.load().npu_recurrent_gated_delta_rule, ssm_state_indices=_int32([0], device)
    )
    out, slow = recur(unit, unit, unit, state.float(), **arguments), state.float()
    arguments.update(beta=unit.new_zeros(1, 1), g=slow.new_full((1, 1), -1e-3))
    recur(unit, unit, unit, slow, **arguments)
    return _all_near(out, expected) and _all_near(1 - slow, 1e-3)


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
    size, element = CHUNKED_HEAD_SIZE, 1 / math.sqrt(CHUNKED_HEAD_SIZE)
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

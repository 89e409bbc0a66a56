"""Sets up each case on the code that vLLM's CPU build runs for it on this machine."""

from collections.abc import Callable
from functools import singledispatch
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from vllm import _custom_ops as ops
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, mamba_ssm
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

from benchmarks.model_ops_cases import Case, Conv, GatedDelta, Latent, Linears, Mamba2, Mixture
from benchmarks.model_ops_ours import Call

_LATENT_BLOCK_SIZE = 16  # the only one that its kernel takes


@singledispatch
def set_up(case: Case) -> Call:
    raise NotImplementedError(case)


def _linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    layer = nn.Module()
    layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
    dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
    multiply, kept = vars(layer)["cpu_linear"], layer.weight
    return lambda x: multiply(x, kept, None)


@set_up.register
def _linears(case: Linears) -> Call:
    rows, weights = case.inputs()
    copies = [list(zip(map(_linear, weights), rows, strict=True)) for _ in range(case.copies)]
    return lambda turn: [linear(x) for linear, x in copies[turn % len(copies)]][-1]


@set_up.register
def _conv(case: Conv) -> Call:
    x, weight, states = case.inputs()
    weight, states, slots = weight.T.contiguous(), states.contiguous().mT, case.slots()
    prefill = (states, case.query_starts(), slots[0], torch.ones(case.requests, dtype=torch.bool))
    if torch.cpu._is_avx512_bf16_supported():
        packed = ops.causal_conv1d_weight_pack(weight)
        if case.decodes:
            return lambda turn: ops.causal_conv1d_update_cpu(
                x, states, packed, None, True, slots[turn % len(slots)], True
            )
        return lambda _: ops.causal_conv1d_fwd_cpu(x.T, packed, None, *prefill, True, True).T
    if case.decodes:
        return lambda turn: causal_conv1d.causal_conv1d_update_cpu(
            x, states, weight, None, "silu", slots[turn % len(slots)]
        )
    return lambda _: causal_conv1d.causal_conv1d_fn_cpu(x.T, weight, None, *prefill).T


@set_up.register
def _gated_delta(case: GatedDelta) -> Call:
    query, key, value, dt, beta = case.inputs()
    heads, (rate, dt_bias) = (query[None], key[None], value[None]), case.decay()
    log_rate, dt_bias = (-rate).log(), dt_bias.bfloat16()
    states, slots, starts = case.matrices().contiguous(), case.slots(), case.query_starts()

    def decode(turn: int) -> Tensor:
        return ops.fused_sigmoid_gating_delta_rule_update_cpu(
            log_rate, dt_bias, *heads, dt, beta, states, slots[turn % len(slots)], starts, True
        )

    def prefill(_: int) -> Tensor:
        gates = ops.fused_gdn_gating_cpu(log_rate, dt, beta, dt_bias)
        return ops.chunk_gated_delta_rule_cpu(
            *heads, *gates, states, True, starts, False, True, slots[0]
        )[0]

    return decode if case.decodes else prefill


@set_up.register
def _mamba2(case: Mamba2) -> Call:
    c, b, x, dt, _ = case.inputs()
    (rate, dt_bias), skip, out = case.decay(), torch.ones(case.heads), torch.empty_like(x)
    states, slots, starts = case.matrices().mT.contiguous(), case.slots(), case.query_starts()
    step, bias, skips = (
        part[..., None].expand(*part.shape, case.value_size) for part in (dt, dt_bias, skip)
    )
    rates = rate[:, None, None].expand(states.shape[1:])

    def decode(turn: int) -> Tensor:
        own = slots[turn % len(slots)]
        return mamba_ssm.selective_state_update(
            states, x, step, rates, b, c, skips, None, bias, True, own, own, out=out
        )

    def prefill(_: int) -> Tensor:
        states[slots[0]] = mamba_ssm._mamba_chunk_scan_combined_fwd_cpu(
            x,
            dt,
            rate,
            b,
            c,
            256,
            out,
            skip,
            None,
            dt_bias,
            cu_seqlens=starts,
            dt_softplus=True,
            state_dtype=states.dtype,
        )
        return out

    return decode if case.decodes else prefill


@set_up.register
def _mixture(case: Mixture) -> Call:
    x, *weights = case.inputs()
    isa = "amx" if torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx() else "vec"
    up, down = (ops.cpu_prepack_moe_weight(weight.contiguous(), isa) for weight in weights)
    routes, out = [(shares, chosen.int()) for chosen, shares in case.routes()], torch.empty_like(x)

    def mix(turn: int) -> Tensor:
        ops.cpu_fused_moe(out, x, up, down, None, None, *routes[turn % len(routes)], "silu", isa)
        return out

    return mix


@set_up.register
def _latent(case: Latent) -> Call:
    return _absorbed_latent(case) if case.decodes else _expanded_latent(case)


def _absorbed_latent(case: Latent) -> Call:
    query, latents, keys, values = case.inputs()
    tables = case.block_tables(_LATENT_BLOCK_SIZE)
    cache = latents.new_empty(tables.numel(), _LATENT_BLOCK_SIZE, case.size)
    for table in tables.flatten(0, 1):
        cache[table] = latents.unflatten(0, (-1, _LATENT_BLOCK_SIZE))
    lengths = torch.full((case.requests,), case.seq_len, dtype=torch.int32)
    plain, rotary = query.tensor_split([case.head_size], 2)
    mixed = query.new_empty(case.tokens, case.heads, case.rank)

    def attend(turn: int) -> Tensor:
        absorbed = torch.cat([plain.transpose(0, 1).bmm(keys).transpose(0, 1), rotary], 2)
        ops.mla_decode_kvcache_cpu(
            mixed, absorbed, cache, case.scale, tables[turn % len(tables)], lengths
        )
        return mixed.transpose(0, 1).bmm(values.mT).transpose(0, 1)

    return attend


def _expanded_latent(case: Latent) -> Call:
    """For a prefill, vLLM expands the latents into heads and attends in float32."""
    query, latents, keys, values = case.inputs()
    expand = _linear(torch.cat([keys, values], 1).flatten(0, 1))
    compressed, rotary = (part.contiguous() for part in latents.tensor_split([case.rank], 1))
    backend, starts = SimpleNamespace(scale=case.scale), case.query_starts()

    def attend(_: int) -> Tensor:
        key, value = expand(compressed).unflatten(1, (case.heads, -1)).chunk(2, 2)
        key = torch.cat([key, rotary[:, None].expand(-1, case.heads, -1)], 2)
        return CPUSDPAMLAPrefillBackend._ragged_sdpa(
            backend, query, key, value, starts, starts, causal=True, return_softmax_lse=False
        )

    return attend

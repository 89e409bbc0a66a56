"""The suite passes sound devices, and each seeded fault fails the rows that are meant for it."""

import math
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from backend_plugin.conformance.suite import all_cases, run_case
from backend_plugin.core.device import Capabilities
from backend_plugin.core.ops import Activation, ExpertActivation, Ops
from backend_plugin.core.plan import Phase
from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.devices.reference.device import ReferenceDevice
from backend_plugin.devices.reference.ops import ReferenceOps

OPS = {name for name in dir(Ops) if not name.startswith("_")}
BF16 = torch.bfloat16


def outcomes(device, op=None, names="", dtype=BF16):
    """By case, for those of `op` whose names match."""
    found = {
        f"{case.op}: {case.name}": run_case(case, device, dtype)
        for case in all_cases(device.capabilities)
        if op in (None, case.op) and re.search(names, case.name)
    }
    assert found
    return found


def failures(*arguments, **keywords):
    found = outcomes(*arguments, **keywords)
    return {name: outcome.detail for name, outcome in found.items() if not outcome.passed}


def with_fault(op, fault):
    """The CPU device, with `fault(the real op, *arguments)` in place of one op."""
    device = CpuDevice()
    real = getattr(device.ops, op)
    setattr(device.ops, op, lambda *arguments: fault(real, *arguments))
    return device


@pytest.mark.parametrize("bases", [(), (Ops,)], ids=["duck-typed", "declared"])
def test_ops_without_the_newer_ones_pass(bases):
    device = CpuDevice()
    older = OPS - {"prepare_quantized_linear", "prepare_quantized_experts", "choose_tokens"}
    older -= {"choose_experts", "create_low_rank", "set_low_rank", "add_low_rank"}
    device.ops = type("OlderOps", bases, {name: getattr(device.ops, name) for name in older})()
    assert failures(device, names="quantized weights|two weight formats|greedy|softmax|ranks") == {}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", Capabilities().dtypes, ids=str)
def test_the_cpu_passes_and_every_op_is_called(dtype):
    device = CpuDevice()
    device.ops = mock.Mock(wraps=device.ops)
    assert failures(device, dtype=dtype) == {}
    assert {name for name, _, _ in device.ops.method_calls} == OPS


class VendorLikeOps(ReferenceOps):
    """Keys and values apart, blocks of 128, and every product rounded to the model's dtype."""

    def write_kv_cache(self, cache, key, value, plan):
        for part, new in zip(cache, (key, value), strict=True):
            assert part.shape[1] % 128 == 0
            assert part.shape[3] % 32 == 0
            part.view(-1, *new.shape[1:])[plan.slots] = new

    def paged_attention(self, out, query, cache, plan, options):
        if options.soft_cap or options.sinks is not None or options.alibi_slopes is not None:
            super().paged_attention(out, query, torch.cat(cache, 3).transpose(1, 2), plan, options)
            return
        group = query.shape[1] // cache[0].shape[2]
        for request, length in enumerate(plan.step.seq_lens):
            rows = slice(*plan.step.query_starts[request : request + 2])
            key, value = (
                part[plan.block_table[request]].flatten(0, 1)[:length].repeat_interleave(group, 1)
                for part in cache
            )
            behind = torch.from_numpy(plan.step.positions[rows])[:, None] - torch.arange(length)
            hidden = (behind < 0) | (behind >= (options.window or length))
            scores = torch.einsum("qhd,khd->hqk", query[rows].float(), key.float())
            scores = scores.to(out.dtype) * options.scale
            weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
            out[rows] = torch.einsum("hqk,khd->qhd", weights.float(), value.float())


@pytest.mark.parametrize(
    "op", ["paged_attention", "write_kv_cache", "cache_tiles", "window width", "mamba2_scan"]
)
def test_a_device_with_a_vendors_cache_and_rounding_passes(op):
    device = ReferenceDevice(torch.device("cpu"))
    device.ops = VendorLikeOps(device.torch_device)
    device.capabilities = Capabilities(
        block_size_multiple=128,
        head_size_multiple=32,
        separate_state_storage=True,
        separate_keys_and_values=True,
    )
    assert failures(device, op) == {}


@pytest.mark.parametrize(("change", "fault"), [(1, "also sees"), (-1, "misses")])
def test_a_window_that_is_off_by_one_fails_every_width_and_names_the_key(change, fault):
    def attend(real, out, query, cache, plan, options):
        real(out, query, cache, plan, replace(options, window=options.window + change))

    for outcome in outcomes(with_fault("paged_attention", attend), "window width").values():
        assert not outcome.passed
        found = re.search(rf"keys (\d+) to \d+, but {fault} key (\d+)", outcome.detail)
        assert int(found[2]) == int(found[1]) - (change == 1)


def test_a_mask_that_shows_the_next_key_fails_every_step():
    def plan(real, step, group):
        # Where the next key has a block, as it has for at least one request of each step.
        room = (group.block_table > 0).sum(1) * group.block_size
        return real(replace(step, seq_lens=step.seq_lens + (step.seq_lens < room)), group)

    for outcome in outcomes(with_fault("plan_attention", plan), "causal mask").values():
        assert not outcome.passed
        found = re.search(r"keys 0 to (\d+), but also sees key (\d+)", outcome.detail)
        assert int(found[2]) == int(found[1]) + 1


def test_a_fault_in_the_decode_kernel_alone_fails_that_row_alone():
    def plan(real, step, group):
        decode = set(step.phases) == {Phase.DECODE}
        return real(replace(step, seq_lens=step.seq_lens - decode), group)

    failed = failures(with_fault("plan_attention", plan), "causal mask", "^[a-z]+$")
    assert list(failed) == ["causal mask: decode"]
    assert "misses key" in failed["causal mask: decode"]


def ignoring(option, default):
    def attend(real, out, query, cache, plan, options):
        real(out, query, cache, plan, replace(options, **{option: default}))

    return attend


def keeping_no_state(real, *arguments):
    *inputs, state, plan = arguments
    return real(*inputs, state.clone(), plan)


# The op, its fault, and the rows that must fail.
FAULTS = {
    "gelu for silu": ("gated_activation", lambda real, x, _: real(x, Activation.GELU), "SILU"),
    "nan": ("linear", lambda real, *given: real(*given) * math.nan, ""),
    "wrong dtype": ("linear", lambda real, *given: real(*given).float(), ""),
    "wrong shape": ("head_linear", lambda real, *given: real(*given)[None], ""),
    "no result": ("weight_rows", lambda *_: None, ""),
    "residual not updated": (
        "rms_norm",
        lambda real, x, weight, epsilon, residual, offset: real(
            x + residual, weight, epsilon, None, offset
        ),
        "residual",
    ),
    "no epsilon": ("rms_norm", lambda real, x, w, _, *rest: real(x, w, 0.0, *rest), "plain"),
    "other rope style": ("rotary_embedding", lambda real, *a: real(*a[:-1], not a[-1]), ""),
    "no clamp": (
        "mix_experts",
        lambda real, x, experts, *routing: real(
            x, replace(experts, activation=ExpertActivation.SILU), *routing
        ),
        "CLAMPED",
    ),
    "no soft cap": ("paged_attention", ignoring("soft_cap", 0.0), "soft cap"),
    "no sinks": ("paged_attention", ignoring("sinks", None), "sinks"),
    "no alibi": ("paged_attention", ignoring("alibi_slopes", None), "ALiBi"),
    "default scale": ("paged_attention", ignoring("scale", 128**-0.5), "scale"),
    "no lookahead": (
        "lookahead_attention",
        lambda real, out, query, cache, ahead, *rest: real(out, query, cache, ahead * 0, *rest),
        "",
    ),
    "weights ignored": ("choose_keys", lambda real, q, w, *rest: real(q, w * 0 + 1, *rest), ""),
    "one key too few": (
        "sparse_latent_attention",
        lambda real, query, cache, chosen, *rest: real(query, cache, chosen[:, :-1], *rest),
        "",
    ),
    "keys for values": ("write_kv_cache", lambda real, c, k, _, plan: real(c, k, k, plan), ""),
    "tiles are copies": ("cache_tiles", lambda real, *a: tuple(map(torch.clone, real(*a))), ""),
    "tiles in rows": ("cache_tiles", lambda real, cache, _: real(cache, 1), ""),
    "convolution keeps no state": ("causal_conv1d", keeping_no_state, ""),
    "general delta rule keeps no state": ("general_delta_rule", keeping_no_state, ""),
    "mamba1 keeps no state": ("mamba1_scan", keeping_no_state, ""),
    "delta rule keeps no state": ("gated_delta_rule", keeping_no_state, ""),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_op_fails_its_rows_even_in_bfloat16(name):
    op, fault, rows = FAULTS[name]
    for outcome in outcomes(with_fault(op, fault), op, rows).values():
        assert not outcome.passed
        assert not outcome.detail.startswith("raised")


def test_float32_tells_the_two_forms_of_gelu_apart():
    device = with_fault("gated_activation", lambda real, x, _: real(x, Activation.GELU_TANH))
    assert failures(device, "gated_activation", "GELU", torch.float32).keys() == {
        "gated_activation: GELU"
    }


def test_an_op_that_raises_is_a_failed_row():
    device = with_fault("rms_norm", mock.Mock(side_effect=RuntimeError("no such kernel")))
    details = {outcome.detail for outcome in outcomes(device, "rms_norm").values()}
    assert details == {"raised RuntimeError: no such kernel"}


def test_cache_memory_that_is_not_zeroed_fails():
    device, memory = CpuDevice(), torch.zeros(2**20, dtype=torch.int8)
    device.allocate_cache = lambda size: memory[:size]
    assert list(failures(device, "allocate_cache").values()) == ["65536 bytes are not zero"]

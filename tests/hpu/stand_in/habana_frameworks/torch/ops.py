"""The ops under `torch.ops.hpu`, with the schemas of release 1.19 of the bridge.

Each assertion is a rule from Intel's sources, or a use that neither Intel's tests nor its vLLM
plugin show to work. The rules on shapes and dtypes are in the fake functions, so that they also
hold while torch compiles.
"""

import torch
from torch.nn import functional

from habana_frameworks import calls
from habana_frameworks.torch import hpu

_LIBRARY = torch.library.Library("hpu", "DEF")
_E4M3 = torch.float8_e4m3fn
_WIDE = (torch.bfloat16, torch.float32)
_ACTIVATIONS = {"gelu": functional.gelu, "relu": functional.relu, "silu": functional.silu}

# A test may put a function here under an op's name, to change or refuse what the op returns.
faults = {}


def _define(schema, fake, compute):
    _LIBRARY.define(schema)
    overload = schema.partition("(")[0]
    name = overload.partition(".")[0]

    def checked(*arguments):
        leaves = torch.utils._pytree.tree_leaves(arguments)
        assert len({x.device for x in leaves if isinstance(x, torch.Tensor)}) == 1
        return fake(*arguments)

    def kernel(*arguments):
        checked(*arguments)
        calls[name] += 1
        return faults.get(name, lambda out: out)(compute(*arguments))

    _LIBRARY.impl(overload, kernel, "CPU")
    torch.library.register_fake(f"hpu::{overload}", checked, lib=_LIBRARY)


def _fake_experts(x, table, weights, w12, w3, permuted, activation, first, last):
    assert x.dim() == 2
    assert table.dtype == torch.int64
    assert table.shape == weights.shape == (len(x), table.shape[1])
    assert {tensor.dtype for tensor in (weights, *w12, *w3)} == {x.dtype}
    assert activation in _ACTIVATIONS
    assert len(w12) == len(w3) == last - first + 1
    hidden, inner = x.shape[1], w3[0].shape[permuted]
    for matrices, shape in ((w12, (hidden, 2 * inner)), (w3, (inner, hidden))):
        assert all(one.shape == (shape[::-1] if permuted else shape) for one in matrices)
    return x.new_empty(x.shape)


def _experts(x, table, weights, w12, w3, permuted, activation, first, last):
    assert table.min() >= 0
    total = torch.zeros(x.shape)
    for expert, matrices in enumerate(zip(w12, w3, strict=True), first):
        both, down = (one.float().T if permuted else one.float() for one in matrices)
        rows, places = torch.where(table == expert)
        gate, up = (x[rows].float() @ both).chunk(2, 1)
        inner = (_ACTIVATIONS[activation](gate) * up).to(x.dtype).float()
        total.index_add_(0, rows, inner @ down * weights[rows, places, None])
    return total.to(x.dtype)


_define(
    "mixture_of_experts.fused_weights(Tensor hidden_states, Tensor expert_routing_table, "
    "Tensor router_weights, Tensor[] w12, Tensor[] w3, bool permuted_weights, str activation, "
    "int experts_min, int experts_max) -> Tensor",
    _fake_experts,
    _experts,
)


def _largest_float8():
    """Gaudi 2 keeps the highest exponent for infinity and NaN."""
    return 240 if hpu.card.name == "GAUDI2" else 448


def _fake_cast(x, scale=None, stochastic=False, is_amax=False, dtype=None, scale_shape=None):
    assert x.dtype in _WIDE
    assert (dtype, stochastic, is_amax, scale_shape) == (_E4M3, False, False, None)
    assert scale is None or scale.dtype in (torch.float32, x.dtype)
    assert scale is None or scale.shape in ((), (1,), (*x.shape[:-1], 1))
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(0, dtype=torch.float32)


def _cast(x, scale=None, stochastic=False, is_amax=False, dtype=None, scale_shape=None):
    scaled = x.float() if scale is None else x.float() * scale
    return scaled.clamp(-_largest_float8(), _largest_float8()).to(dtype), torch.empty(0)


_define(
    "cast_to_fp8_v2(Tensor input, Tensor? scale=None, bool stochastic_rounding=False, "
    "bool is_amax=False, ScalarType dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
    _fake_cast,
    _cast,
)


def _fake_gemm(
    a, trans_a, b, trans_b, d, dtype, a_scale=None, b_scale=None, bias=None, add=False, shape=None
):
    assert a.dtype == b.dtype == _E4M3
    assert dtype in _WIDE
    assert (d, add, shape) == (None, False, None)
    (rows, inner), (b_inner, columns) = (a.T if trans_a else a).shape, (b.T if trans_b else b).shape
    assert inner == b_inner
    for scale, per_channel in ((a_scale, (rows, 1)), (b_scale, (columns,))):
        assert scale is None or (scale.dtype in _WIDE and scale.shape in ((), (1,), per_channel))
    assert bias is None or (bias.shape, bias.dtype) == ((columns,), dtype)
    return a.new_empty(rows, columns, dtype=dtype)


def _gemm(a, trans_a, b, trans_b, d, dtype, a_scale=None, b_scale=None, bias=None, *unused):
    a, b = (x.float().masked_fill(x.float().abs() > _largest_float8(), torch.nan) for x in (a, b))
    out = (a.T if trans_a else a) @ (b.T if trans_b else b)
    for scale in (a_scale, b_scale):
        out = out if scale is None else out * scale
    return (out if bias is None else out + bias).to(dtype)


_define(
    "fp8_gemm_v2(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
    "Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, Tensor? bias=None, "
    "bool accumulate=False, int[]? B_scale_shape=None) -> Tensor",
    _fake_gemm,
    _gemm,
)


def _fake_convert(words, scale, zero_point, dtype):
    """The op has no argument for the group size, so the groups must divide the rows evenly."""
    assert words.dtype == torch.int32
    assert scale.dtype == dtype
    assert dtype in _WIDE
    (rows, width), (groups, columns) = words.shape, scale.shape
    assert (rows % groups, columns) == (0, 8 * width)
    if zero_point is not None:
        assert (zero_point.dtype, zero_point.shape) == (torch.int32, (groups, width))
    return words.new_empty(rows, columns, dtype=dtype)


def _convert(words, scale, zero_point, dtype):
    def digits(packed):
        return torch.stack([packed >> shift & 15 for shift in range(0, 32, 4)], 2).flatten(1)

    values = digits(words).unflatten(0, (len(scale), -1))
    if zero_point is not None:
        values = values - digits(zero_point)[:, None]
    return (values.to(dtype) * scale[:, None]).flatten(0, 1)


_define(
    "convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype) "
    "-> Tensor",
    _fake_convert,
    _convert,
)

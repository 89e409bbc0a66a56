"""Quantized weights carry their format to the kernels, and the untagged calls keep working."""

from dataclasses import dataclass

import pytest
import torch

from backend_plugin.core.integers import NORMAL_LEVELS, IntegerWeight
from backend_plugin.core.ops import Activation, ExpertActivation, Experts, QuantizedExperts
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.devices.cpu.weight_format import FormatTag, format_argument
from backend_plugin.devices.reference.ops import ReferenceOps
from tests.support.numerics import assert_same_bits, random_tensor

BF16, SILU = torch.bfloat16, ExpertActivation.SILU
EXPERTS, HIDDEN, INNER, TOKENS = 2, 128, 64, 3
UP = random_tensor(EXPERTS, 2 * INNER, HIDDEN, dtype=BF16, seed=1, scale=0.1)
DOWN = random_tensor(EXPERTS, HIDDEN, INNER, dtype=BF16, seed=2, scale=0.1)
X = random_tensor(TOKENS, HIDDEN, dtype=BF16)
ROUTING = torch.tensor([[1], [0], [1]]), torch.ones(TOKENS, 1)

# For each tag, the bits that `quantize` takes and the words of the untagged `format`.
UNTAGGED = {
    FormatTag.PLAIN: (None, None),
    FormatTag.COMPACT: (None, None),
    FormatTag.INT8: (8, torch.tensor([8, 1, 32, *[0] * 16], dtype=torch.int32)),
    FormatTag.INT4: (4, torch.tensor([4, 1, 32, *NORMAL_LEVELS], dtype=torch.int32)),
}


def tag_of(packed):
    return packed.format.view(torch.int32)[0].item()


def quantized_experts(up, down):
    return QuantizedExperts(EXPERTS, iter(up), iter(down), None, None, SILU)


@pytest.mark.parametrize("tag", UNTAGGED, ids=lambda tag: tag.name)
def test_untagged_calls_give_the_bits_of_tagged_ones(native, ops, tag):
    bits, words = UNTAGGED[tag]
    ops.compacts, experts = tag is FormatTag.COMPACT, Experts(UP, DOWN, None, None, SILU)
    if bits:
        weight = ops.prepare_integer_linear(ops.quantize(UP[0], bits), None)
        experts, untagged = ops.prepare_integer_experts(experts, bits), (words,)
    else:
        weight, experts = ops.prepare_linear(UP[0], None), ops.prepare_experts(experts)
        untagged = ()
    assert tag_of(weight) == tag_of(experts.up) == tag_of(experts.down) == tag

    out, indices = torch.zeros_like(X), torch.tensor([127, 0, 17])
    native.linear.default(out, X, weight.panels, None, HIDDEN, *untagged)
    assert_same_bits(out, ops.linear(X, weight))
    native.weight_rows.default(out, weight.panels, indices, 2 * INNER, *untagged)
    assert_same_bits(out, ops.weight_rows(weight, indices))
    stacks = experts.up.panels, experts.down.panels
    native.mix_experts.default(out, X, *stacks, None, None, *ROUTING, HIDDEN, INNER, 0, *untagged)
    assert_same_bits(out, ops.mix_experts(X, experts, *ROUTING))
    if not bits:
        native.head_linear.default(out[:, None], X[:, None], weight.panels, HIDDEN)
        assert_same_bits(out, ops.linear(X, weight))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (torch.tensor([5, 1, 32, *[0] * 16], dtype=torch.int32), "4 or 8 bits, not 5"),
        (torch.tensor([8, 8, 32, *[0] * 16], dtype=torch.int32), "unknown grouping 8"),
        (torch.tensor([8, 7, 16, *[0] * 16], dtype=torch.int32), "grouping 7 needs 6 bits"),
        (torch.tensor([4, 6, 32, *range(1, 17)], dtype=torch.int32), "must be 0 to 15"),
        (torch.tensor([4, 4, 32, *range(1, 17)], dtype=torch.int32), "must fit in 5 bits"),
        (torch.tensor([8, 4, 32, *[0] * 16], dtype=torch.int32), "grouping 4 needs 4 bits"),
        (torch.tensor([4, 5, 32, *[0] * 16], dtype=torch.int32), "and groups of 16"),
        (format_argument(FormatTag.FLOAT8), "a multiple of 32 inputs, up to 256, not 0"),
        (torch.tensor([8, 1, 32], dtype=torch.int32), r"format must be int32 \[19\]"),
        (format_argument(FormatTag.COMPACT)[:-1], r"format must be int8 \[28\]"),
        (format_argument(FormatTag.PLAIN), "packed must be bfloat16"),
    ],
)
def test_a_wrong_format_is_refused_and_not_guessed_from_the_weight(native, ops, wrong, message):
    ops.compacts, out = True, torch.zeros_like(X)
    packed = ops.prepare_linear(UP[0], None).panels
    with pytest.raises(ValueError, match=message):
        native.linear.default(out, X, packed, None, HIDDEN, wrong)
    assert not out.any()


def test_experts_take_the_weights_of_linear_layers_in_two_formats(ops):
    up = [ops.quantize(matrix, 4) for matrix in UP]
    scales = torch.full((HIDDEN, 2), 2.0**-9)
    zeros = torch.full((HIDDEN, 2), 3, dtype=torch.int8)
    down = [
        IntegerWeight.evenly_spaced(BF16, 8, (matrix * 200).char(), scales, zeros, 32)
        for matrix in DOWN
    ]
    out = ops.mix_experts(X, ops.prepare_quantized_experts(quantized_experts(up, down)), *ROUTING)
    for token, expert in enumerate(ROUTING[0][:, 0]):
        inner = ops.linear(X[token], ops.prepare_quantized_linear(up[expert], None))
        inner = ops.gated_activation(inner, Activation.SILU)
        expected = ops.linear(inner, ops.prepare_quantized_linear(down[expert], None))
        assert_same_bits(out[token], expected)


def test_the_experts_of_one_projection_must_share_a_format(ops):
    """These two pack to the same size, and differ only in the values of their codes."""
    rounded = ops.quantize(UP[0], 4)
    relabelled = IntegerWeight(
        BF16, rounded.codes, rounded.scales, tuple(range(-8, 8)), 32, rounded.group_scales
    )
    down = [ops.quantize(matrix, 4) for matrix in DOWN]
    with pytest.raises(ValueError, match=r"Expert 1 is .* but expert 0 is"):
        ops.prepare_quantized_experts(quantized_experts([rounded, relabelled], down))
    with pytest.raises(ValueError, match="shorter"):
        ops.prepare_quantized_experts(quantized_experts([rounded], down))


class OutsideOps(ReferenceOps):
    """A device from another package, which knows only the ops for floats and integers."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.seen = []

    def prepare_linear(self, weight, bias):
        self.seen.append("linear")
        return super().prepare_linear(weight, bias)

    def prepare_integer_linear(self, weight, bias):
        self.seen.append(weight.codes.dtype)
        return super().prepare_integer_linear(weight, bias)

    def prepare_experts(self, experts):
        self.seen.append(type(experts))
        return super().prepare_experts(experts)


def test_an_outside_devices_overrides_still_get_integer_weights():
    ops = OutsideOps()
    codes = torch.tensor([[1, -2]], dtype=torch.int8)
    weight = IntegerWeight(torch.float32, codes, torch.tensor([0.5]), None, 32, None, None)
    assert ops.linear(torch.ones(1, 2), ops.prepare_integer_linear(weight, None)).item() == -0.5
    experts = ops.prepare_integer_experts(Experts(UP, DOWN, None, None, SILU), 8)
    assert ops.seen == [torch.int8, "linear", Experts]
    assert_same_bits(experts.down[1], ops.quantize(DOWN[1], 8).dense())


@dataclass
class Float8Weight(QuantizedWeight):
    """A family of weights that no device has a kernel for."""

    codes: torch.Tensor
    dtype, format, shape = BF16, None, None

    def dense(self):
        return self.codes.to(self.dtype)


def test_an_outside_device_gets_a_format_that_it_does_not_know_as_floats():
    ops = OutsideOps()
    up, down = ([Float8Weight(x.to(torch.float8_e4m3fn)) for x in stack] for stack in (UP, DOWN))
    assert_same_bits(ops.linear(X, ops.prepare_quantized_linear(up[0], None)), X @ up[0].dense().T)
    experts = ops.prepare_quantized_experts(quantized_experts(up, down))
    assert ops.seen == ["linear", Experts]
    assert_same_bits(experts.down[1], down[1].dense())

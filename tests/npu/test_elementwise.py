import pytest
import torch

from backend_plugin.core.ops import Activation
from tests.npu.problems import REFERENCE
from tests.support.numerics import DTYPES, assert_close, random_tensor

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


@pytest.mark.parametrize("tokens", [0, 5])
def test_norms(start, dtype, tokens):
    device, runtime = start()
    x, weight = random_tensor(tokens, 3, 96, dtype=dtype)[..., :64], random_tensor(64, dtype=dtype)
    for gamma, offset in ((weight, 0.0), (None, 0.0), (weight, 1.0)):
        ours, theirs = (random_tensor(*x.shape, dtype=dtype, seed=1) for _ in range(2))
        for residuals in ((None, None), (ours, theirs)):
            assert_close(
                device.ops.rms_norm(x, gamma, 1e-2, residuals[0], offset),
                REFERENCE.rms_norm(x, gamma, 1e-2, residuals[1], offset),
            )
        assert torch.equal(ours, theirs)
    assert runtime.kernels.calls == ({"npu_rms_norm": 4, "npu_add_rms_norm": 2} if tokens else {})


@pytest.mark.parametrize("neox_style", [True, False])
@pytest.mark.parametrize(
    ("head_size", "rotated", "heads_apart", "with_key", "fits"),
    [
        (64, 64, False, True, True),
        (128, 32, True, True, True),
        (64, 24, False, True, False),
        (40, 32, False, True, False),
        (64, 64, False, False, False),
    ],
)
def test_rope(
    start, plugin_warnings, dtype, neox_style, head_size, rotated, heads_apart, with_key, fits
):
    device, runtime = start()
    positions, table = torch.tensor([7, 0, 30]), random_tensor(31, rotated, dtype=dtype, scale=0.5)

    def rotate(ops):
        fused = random_tensor(3, 6 * head_size, dtype=dtype, seed=1)
        query, key, _ = fused.split([4 * head_size, head_size, head_size], 1)
        if heads_apart:
            query, key = (part.unflatten(1, (-1, head_size)) for part in (query, key))
        ops.rotary_embedding(
            positions, query, key if with_key else None, table, head_size, neox_style
        )
        return fused

    assert_close(rotate(device.ops), rotate(REFERENCE))
    assert (runtime.kernels.calls["npu_mrope"], len(plugin_warnings)) == (fits, not fits)


@pytest.mark.parametrize("activation", Activation)
def test_gated_activations(start, plugin_warnings, dtype, activation):
    device, runtime = start()
    for x in (random_tensor(4, 80, dtype=dtype)[:, 8:], torch.empty(0, 8, dtype=dtype)):
        expected = REFERENCE.gated_activation(x, activation)
        assert_close(device.ops.gated_activation(x, activation), expected)
    fits = activation is Activation.SILU
    assert (runtime.kernels.calls["npu_swiglu"], len(plugin_warnings)) == (fits, not fits)

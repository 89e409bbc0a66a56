import pytest
import torch

from backend_plugin.core.ops import Activation
from tests.npu.problems import REFERENCE
from tests.support.numerics import DTYPES, assert_close, random_tensor

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


@pytest.mark.parametrize("tokens", [0, 5])
def test_norms(start, dtype, tokens):
    device, kernels = start()
    for weighted, offset in ((True, 0.0), (False, 0.0), (True, 1.0)):
        results = []
        for ops in (device.ops, REFERENCE):
            x = random_tensor(tokens, 3, 96, dtype=dtype).to(ops.device)[..., :64]
            gamma = random_tensor(64, dtype=dtype).to(ops.device) if weighted else None
            residual = random_tensor(*x.shape, dtype=dtype, seed=1).to(ops.device)
            outs = [ops.rms_norm(x, gamma, 1e-2, stream, offset) for stream in (None, residual)]
            results.append(torch.stack([*outs, residual]).cpu())
        assert_close(*results)
        assert torch.equal(results[0][2], results[1][2])
    fused = {"npu_rms_norm": 2, "npu_add_rms_norm": 2, "npu_gemma_rms_norm": 2}
    assert kernels.calls == (fused if tokens else {})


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
    device, kernels = start()
    positions, table = torch.tensor([7, 0, 30]), random_tensor(31, rotated, dtype=dtype, scale=0.5)

    def rotate(ops):
        fused = random_tensor(3, 6 * head_size, dtype=dtype, seed=1).to(ops.device)
        query, key, _ = fused.split([4 * head_size, head_size, head_size], 1)
        if heads_apart:
            query, key = (part.unflatten(1, (-1, head_size)) for part in (query, key))
        ops.rotary_embedding(
            positions.to(ops.device),
            query,
            key if with_key else None,
            table.to(ops.device),
            head_size,
            neox_style,
        )
        return fused.cpu()

    assert_close(rotate(device.ops), rotate(REFERENCE))
    assert (kernels.calls["npu_mrope"], len(plugin_warnings)) == (fits, not fits)


@pytest.mark.parametrize("activation", Activation)
def test_gated_activations(start, plugin_warnings, dtype, activation):
    device, kernels = start()
    for x in (random_tensor(4, 80, dtype=dtype)[:, 8:], torch.empty(0, 8, dtype=dtype)):
        expected = REFERENCE.gated_activation(x, activation)
        assert_close(device.ops.gated_activation(x.npu(), activation).cpu(), expected)
    assert kernels.calls["npu_swiglu"] == (activation is Activation.SILU)
    assert plugin_warnings == []

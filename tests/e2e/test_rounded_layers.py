"""Which layers `--quantization` rounds, and which of them keep their floats."""

import pytest
from vllm.model_executor.layers.linear import LinearBase

from backend_plugin.host.layers import linear
from tests.support.engine import runner_of
from tests.support.scenarios import small_engine
from tests.support.tiny_models import tiny_model

# The last parts of the names of the layers that stay exact, and of those that are routers.
EXACT = {"gate", "classifier", "kv_b_proj", "weights_proj", "wk", "wk_weights_proj"}
ROUTERS = {"gate", "classifier"}


@pytest.mark.version_sensitive
@pytest.mark.parametrize("name", ["glm-dsa", pytest.param("longcat", marks=pytest.mark.exhaustive)])
def test_latent_attention_is_rounded_and_held_once_but_the_indexers_keys_are_exact(
    monkeypatch, name
):
    rounded, prepare = [], linear._prepare

    def recording(ops, weight, bias, bits):
        prepared = prepare(ops, weight, bias, bits)
        if bits:
            rounded.append(prepared)
        return prepared

    monkeypatch.setattr(linear, "_prepare", recording)
    with small_engine(tiny_model(name), quantization="int4") as llm:
        modules = runner_of(llm).model.named_modules()
        layers = [(key.rpartition(".")[2], x) for key, x in modules if isinstance(x, LinearBase)]
        assert "fused_qkv_a_proj" in dict(layers)
        for kind, layer in layers:
            parts = getattr(layer.quant_method, "_parts", ())
            is_rounded = any(part is other for part in parts for other in rounded)
            assert is_rounded == (kind not in EXACT), kind
            assert kind in ROUTERS or not layer.weight.numel(), kind

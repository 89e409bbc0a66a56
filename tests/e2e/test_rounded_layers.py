"""Which layers `--quantization` rounds, and which of them keep their floats."""

import pytest
import torch
from vllm.model_executor.layers.linear import LinearBase

from backend_plugin.devices.cpu.weight_format import FormatTag
from tests.support.engine import runner_of
from tests.support.scenarios import small_engine
from tests.support.tiny_models import tiny_model

# The last parts of the names of the layers that stay exact, and of those that are routers.
EXACT = {"gate", "classifier", "kv_b_proj", "weights_proj", "wk", "wk_weights_proj"}
ROUTERS = {"gate", "classifier"}


def integer_parts(layer):
    """The outputs and the bits of each part that is packed as integers."""
    bits = {FormatTag.INT4: 4, FormatTag.INT8: 8}
    parts = getattr(layer.quant_method, "_parts", ())
    tags = [part.format.view(torch.int32)[0].item() for part in parts]
    return [(part.outputs, bits[tag]) for part, tag in zip(parts, tags, strict=True) if tag in bits]


def test_attentions_values_keep_8_bits():
    with small_engine(tiny_model("qwen3"), quantization="int4") as llm:
        attention = runner_of(llm).model.model.layers[0].self_attn
        queries, keys = attention.q_size, attention.kv_size
        assert integer_parts(attention.qkv_proj) == [(queries + keys, 4), (keys, 8)]
        assert integer_parts(attention.o_proj) == [(attention.hidden_size, 4)]


@pytest.mark.version_sensitive
@pytest.mark.parametrize("name", ["glm-dsa", pytest.param("longcat", marks=pytest.mark.exhaustive)])
def test_latent_attention_is_rounded_and_held_once_but_the_indexers_keys_are_exact(name):
    with small_engine(tiny_model(name), quantization="int4") as llm:
        modules = runner_of(llm).model.named_modules()
        layers = [(key.rpartition(".")[2], x) for key, x in modules if isinstance(x, LinearBase)]
        assert "fused_qkv_a_proj" in dict(layers)
        for kind, layer in layers:
            assert bool(integer_parts(layer)) == (kind not in EXACT), kind
            assert kind in ROUTERS or not layer.weight.numel(), kind

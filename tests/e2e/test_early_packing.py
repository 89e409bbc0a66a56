"""Layers are rounded and packed while the checkpoint is still being read."""

import pytest
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from backend_plugin.core.memory import Memory
from backend_plugin.host.current import current_device
from backend_plugin.host.layers.linear import PreparedMethod
from backend_plugin.host.model import early_packing
from backend_plugin.host.model.accounting.ledger import Ledger
from tests.support.checkpoints import refusal
from tests.support.engine import assert_same, generate, greedy, runner_of
from tests.support.estimate import estimate_model
from tests.support.quantized import quantized
from tests.support.scenarios import PROMPTS, small_engine
from tests.support.tiny_models import tiny_model

WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 4}


def answer(model, **settings):
    with small_engine(model, **settings) as llm:
        return generate(llm, PROMPTS[3:4], greedy(2, prompt_logprobs=5))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        # Its experts and linear layers have biases.
        ("gpt-oss", {"quantization": "int8"}),
        pytest.param(
            "deepseek-v3",
            {"quantization": "int4", "dtype": "bfloat16", "load_format": "dummy"},
            marks=pytest.mark.version_sensitive,
        ),
    ],
)
def test_the_bits_are_those_of_rounding_after_loading(monkeypatch, capfd, name, settings):
    early = answer(tiny_model(name), **settings)
    assert "Packing quantized layers: 100%" in capfd.readouterr().err
    monkeypatch.setattr(early_packing, "layers_packed_early", lambda model, config: [])
    assert_same(early, answer(tiny_model(name), **settings), tolerance=0)


def device_bytes(model):
    """What the model's parameters and the device's packed weights really take."""
    total = sum(weight.nbytes for weight in model.parameters())
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(layer, RoutedExperts):
            total += method._experts.up.panels.nbytes + method._experts.down.panels.nbytes
        elif isinstance(method, PreparedMethod):
            total += sum(part.panels.nbytes for part in method._parts)
    return total


@pytest.mark.version_sensitive
@pytest.mark.parametrize("quantization", ["int4", None])
def test_one_layer_at_a_time_is_unpacked_and_doctor_counts_the_rest(monkeypatch, quantization):
    model = tiny_model("qwen3-moe", **WIDE)
    model = model if quantization else str(quantized(model, "gptq", r"experts\.")[0])
    counts, take = [], Ledger.take_written_layers

    def counting(ledger):
        written = {x.layer for x in ledger.targets if x.writes and any(x.tensor.stride())}
        kinds = (RoutedExperts, LinearBase) if quantization else RoutedExperts
        unpacked = [x for x in written if isinstance(x, kinds) and "Gate" not in type(x).__name__]
        counts.append(len(unpacked))
        return take(ledger)

    monkeypatch.setattr(Ledger, "take_written_layers", counting)
    flags = ["--skip-tokenizer-init", *([f"--quantization={quantization}"] if quantization else [])]
    estimate = estimate_model(model, "float32", 256, flags)
    with small_engine(model, quantization=quantization) as llm:
        real = device_bytes(runner_of(llm).model)
    # The tensors come in alphabetical order, which puts o_proj between the parts of qkv_proj.
    assert max(counts) == (2 if quantization else 1)
    assert estimate.facts()["weights_bytes"] == pytest.approx(real, rel=0.03)


def test_a_model_needs_room_only_for_its_rounded_weights(monkeypatch):
    model, device = tiny_model("qwen3-moe", **WIDE), current_device()
    # The floats take 20 MiB, of which each layer of experts has 4.5.
    scarce, memory = [Memory(2**34, 10 * 2**20, 0)] * 2, type(device).memory
    monkeypatch.setattr(type(device), "memory", lambda x: scarce.pop() if scarce else memory(x))
    assert "weights need 19.8 MiB" in refusal(model)
    assert answer(model, quantization="int4")
    assert not scarce

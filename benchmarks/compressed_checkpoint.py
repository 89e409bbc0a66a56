"""Writes a model in a compressed-tensors format, with that library. Weights go to the nearest level."""

from pathlib import Path
from typing import Any

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer

W8A8 = {
    "weights": {"num_bits": 8, "strategy": "channel"},
    "input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True},
}


def write_compressed(
    source: str | Path, target: Path, scheme: dict[str, Any], ignore: tuple[str, ...] = ()
) -> None:
    """`scheme` has the fields of a QuantizationScheme. `ignore` adds to the output head."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    config = QuantizationConfig.model_validate(
        {
            "config_groups": {"all": {"targets": ["Linear"], **scheme}},
            "ignore": ["lm_head", *ignore],
        }
    )
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(str(target))
    AutoTokenizer.from_pretrained(source).save_pretrained(target)


@torch.no_grad()
def _calibrate(layer: Any) -> None:
    shape = layer.weight_scale.shape
    low, high = layer.weight.reshape(*shape, -1).aminmax(dim=-1)
    scales, zeros = calculate_qparams(low, high, layer.quantization_scheme.weights)
    layer.weight_scale.copy_(scales)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zeros)
    if hasattr(layer, "input_scale"):
        layer.input_scale.fill_(1)

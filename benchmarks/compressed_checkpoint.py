"""Rounds a model to the nearest levels, and writes it with the compressed-tensors library."""

import shutil
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    fake_quantize,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM

W8A8 = {
    "weights": {"num_bits": 8, "strategy": "channel"},
    "input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True},
}
FP8_BLOCKS = {
    "weights": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
}


def write_compressed(
    source: str | Path,
    target: Path,
    scheme: dict[str, Any],
    ignore: tuple[str, ...] = (),
    dense_target: Path | None = None,
) -> None:
    """`scheme` has the fields of a QuantizationScheme. `ignore` adds to the output head.

    `dense_target` gets a checkpoint of floats, with the weights that the compressed one stands for.
    """
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    config = QuantizationConfig.model_validate(
        {
            "config_groups": {"all": {"targets": ["Linear"], **scheme}},
            "ignore": ["lm_head", *ignore],
        }
    )
    apply_quantization_config(model, config)
    rounded = {
        f"{name}.weight": _calibrate(layer)
        for name, layer in model.named_modules()
        if hasattr(layer, "weight_scale")
    }
    if dense_target:
        dense = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
        dense.load_state_dict(rounded, strict=False)
        dense.save_pretrained(dense_target)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(str(target))
    for file in Path(source).glob("tokenizer*"):
        shutil.copy(file, target)


@torch.no_grad()
def _calibrate(layer: Any) -> torch.Tensor:
    """Sets the scales, and returns the weight as they round it."""
    shape, settings, whole = layer.weight_scale.shape, layer.quantization_scheme.weights, None
    groups = layer.weight
    if settings.block_structure:
        groups = groups.view(shape[0], -1, shape[1], settings.block_structure[1]).transpose(1, 2)
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.copy_(generate_gparam(*layer.weight.aminmax()))
    scales, zeros = calculate_qparams(*groups.reshape(*shape, -1).aminmax(dim=-1), settings, whole)
    layer.weight_scale.copy_(scales)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zeros)
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).fill_(1)
    return fake_quantize(layer.weight, scales, zeros, settings, global_scale=whole)

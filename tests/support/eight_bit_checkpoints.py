"""Checkpoints with one int8 scale for each output, as ModelSlim and llm-compressor write them."""

import json
import re

import torch

from tests.support.checkpoints import edited, read_tensors
from tests.support.quantized import PROJECTIONS, compressed_config


def _rounded(source):
    """By layer: the codes, and their scales as [outputs, 1]."""
    for name, weight in read_tensors(source).items():
        if re.search(PROJECTIONS, name):
            scales = weight.abs().amax(1, keepdim=True) / 127
            yield name.removesuffix(".weight"), (weight / scales).round().char(), scales


def _floats(source):
    return edited(source, {f"{x}.weight": codes * scales for x, codes, scales in _rounded(source)})


def compressed_int8(source, rounds_inputs):
    """The checkpoint, and one of floats with the same values."""
    config = compressed_config("int-quantized", num_bits=8, strategy="channel", group_size=None)
    if rounds_inputs:
        inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
        config["config_groups"]["all"]["input_activations"] = inputs
    stored = {}
    for layer, codes, scales in _rounded(source):
        stored |= {f"{layer}.weight": codes, f"{layer}.weight_scale": scales}
    return edited(source, stored, config), _floats(source)


def modelslim(source, kind, scales_as_bits=False, tensors=None, description=None):
    """The same pair. As in the tool's own recipes, experts never have a fixed scale for inputs."""
    stored, kinds = {}, dict.fromkeys(read_tensors(source), "FLOAT")
    for layer, codes, scales in _rounded(source):
        own_kind = "W8A8_DYNAMIC" if kind != "W8A16" and ".experts." in layer else kind
        own = {"weight": codes}
        if own_kind != "W8A8":
            own |= {"weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
        if own_kind in ("W8A8", "W8A8_MIX"):
            # Each layer has another scale, so that fused layers cannot share one.
            step, offset = torch.tensor([0.01 + len(layer) / 1000 + ("k_" in layer)]), 3.0
            both = step * scales[:, 0]
            own |= {
                "input_scale": step,
                "input_offset": torch.tensor([offset]),
                "deq_scale": both.view(torch.int32).long() if scales_as_bits else both,
                "quant_bias": (-offset * codes.float().sum(1)).int(),
            }
        stored |= {f"{layer}.{name}": tensor for name, tensor in own.items()}
        kinds |= {f"{layer}.{name}": own_kind for name in own}
    folder = edited(source, stored | (tensors or {}))
    (folder / "model.safetensors").rename(folder / "quant_model_weights.safetensors")
    facts = {"version": "1.0.0", "model_quant_type": kind, "metadata": {}, "group_size": 0}
    described = kinds | dict.fromkeys(tensors or (), "FLOAT") | facts | (description or {})
    (folder / "quant_model_description.json").write_text(json.dumps(described))
    return folder, _floats(source)

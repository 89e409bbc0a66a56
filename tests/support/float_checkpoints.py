"""Seeded checkpoints of 8-bit and 4-bit floats, with their twins in float32.

The packing here shares no code with the plugin.
"""

import re
from functools import partial

import torch

from tests.support.checkpoints import edited, read_tensors
from tests.support.quantized import PROJECTIONS

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _float8(weight, scales):
    codes = (weight / scales).to(E4M3)
    return codes, codes.float() * scales


def _float4(groups, scales):
    """Returns pairs of codes, the first in the low bits, and the values that they stand for."""
    codes = ((groups / scales)[..., None] - E2M1).abs().argmin(-1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), (E2M1[codes] * scales).flatten(-2)


def per_tensor(weight):
    scale = weight.abs().amax() / 448
    codes, values = _float8(weight, scale)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, values


def per_channel(weight):
    scales = weight.abs().amax(1) / 448
    codes, values = _float8(weight, scales[:, None])
    return {"weight": codes, "weight_scale": scales}, values


def in_blocks(size, weight):
    """The last block in each direction may be cut short."""
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0]
    spread = torch.kron(largest / 448, torch.ones(size))
    codes, values = _float8(weight, spread[: weight.shape[0], : weight.shape[1]])
    return {"weight": codes, "weight_scale_inv": largest / 448}, values


def nvfp4(weight):
    groups, whole = weight.unflatten(1, (-1, 16)), weight.abs().amax() / 448 / 6
    scales = (groups.abs().amax(2) / 6 / whole).to(E4M3)
    codes, values = _float4(groups, (scales.float() * whole)[..., None])
    stored = {"weight": codes.flatten(1), "weight_scale": scales, "weight_scale_2": whole}
    return {**stored, "input_scale": torch.tensor(0.1)}, values


def _modelopt(algorithm):
    return {
        "quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"],
        "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
        "producer": {"name": "modelopt", "version": "0.33.0"},
    }  # fmt: skip


def _blocks(*size):
    fields = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": list(size)}
    return partial(in_blocks, size), {"quant_method": "fp8", **fields}


# For each format: its packer, and its quantization_config.
FORMATS = {
    "fp8": (per_tensor, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8-blocks": _blocks(16, 32),
    "fp8-128": _blocks(128, 128),
    "modelopt-fp8": (per_tensor, _modelopt("FP8")),
    "modelopt-channels": (per_channel, _modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt-nvfp4": (nvfp4, _modelopt("NVFP4")),
}


def in_small_floats(source, kind, layers=PROJECTIONS):
    """The checkpoint, and one of float32 with the same values."""
    pack, config = FORMATS[kind]
    stored, floats = {}, {}
    for name, weight in read_tensors(source).items():
        if re.search(layers, name):
            tensors, floats[name] = pack(weight)
            stored |= {name.removesuffix("weight") + kind: x for kind, x in tensors.items()}
    return edited(source, stored, config), edited(source, floats)


def mimo_in_shares(source, shares, fused):
    """The same for MiMo-V2, whose Q, K and V were rounded as each of `shares` ranks holds them."""
    pack, config = FORMATS["fp8-128"]
    rest, twin = in_small_floats(source, "fp8-128", r"(o|gate|up|down)_proj\.weight")
    tensors, stored, floats = read_tensors(source), {}, {}
    for stem in {name.partition("q_proj")[0] for name in tensors if "q_proj" in name}:
        names = [f"{stem}{part}_proj.weight" for part in "qkv"]
        held = zip(*(tensors[name].chunk(shares) for name in names), strict=True)
        packed, values = zip(*(pack(torch.cat(share)) for share in held), strict=True)
        ends = torch.tensor([len(tensors[name]) // shares for name in names[:2]]).cumsum(0)

        def apart(pieces, ends):
            return map(torch.cat, zip(*(x.tensor_split(ends) for x in pieces), strict=True))

        floats |= zip(names, apart(values, ends), strict=True)
        for suffix, own_ends in (("", ends), ("_scale_inv", -(-ends // 128))):
            pieces = [share[f"weight{suffix}"] for share in packed]
            if fused:
                stored |= {f"{stem}qkv_proj.weight{suffix}": torch.cat(pieces)}
                stored |= dict.fromkeys(names)
            else:
                stored |= zip((x + suffix for x in names), apart(pieces, own_ends), strict=True)
    layout = {"attention_projection_layout": "fused_qkv"} if fused else {}
    return edited(rest, stored, config, **layout), edited(twin, floats)


def gpt_oss_in_mxfp4(source):
    """The same for gpt-oss, whose floats are [experts, inputs, outputs]."""
    stored, floats = {}, {}
    for name, weight in read_tensors(source).items():
        if re.search(r"experts\.(gate_up|down)_proj$", name):
            groups = weight.mT.unflatten(2, (-1, 32))
            exponents = (groups.abs().amax(3) / 6).log2().ceil()
            codes, values = _float4(groups, exponents.exp2()[..., None])
            floats[name], stored[name] = values.mT, None
            stored |= {f"{name}_blocks": codes, f"{name}_scales": (exponents + 127).byte()}
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    return edited(source, stored, config), edited(source, floats)

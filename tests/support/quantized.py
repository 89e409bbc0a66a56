"""Seeded checkpoints in GPTQ's, AWQ's and compressed-tensors' layouts, with their twins in floats.

The packing here shares no code with the plugin. tests/data has files from the tools themselves.
"""

import re

import torch

from tests.support.checkpoints import edited, read_tensors

GROUP = 32
# The experts and the other projections of attention and of MLPs, but no router.
PROJECTIONS = r"(self_attn|mlp|block_sparse_moe)\..*(_proj|_proj_with_mqa|\.w[123])\.weight"


def words(codes, bits):
    """Packs the last dimension into int32s, with the first code in the lowest bits."""
    shifts = torch.arange(0, 32, bits)
    return (codes.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def gptq(codes, scales, zeros, groups, bits):
    qzeros = words(zeros.T - 1, bits)
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}


def awq(codes, scales, zeros, groups, bits):
    def interleaved(table):
        return words(table.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), bits)

    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}


def packed(codes, scales, zeros, groups, bits):
    return {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_zero_point": words(zeros.T, bits).T,
        "weight_shape": torch.tensor(codes.shape),
        "weight_g_idx": groups,
    }


def bytes_(codes, scales, zeros, groups, bits):
    return {"weight": (codes - 2 ** (bits - 1)).char(), "weight_scale": scales}


def compressed_config(kind, **weights):
    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP, **weights}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    ignore = ["lm_head", "re:.*linear_attn.*", "re:.*shared_expert_gate"]
    return {
        "quant_method": "compressed-tensors", "format": kind, "config_groups": groups,
        "ignore": ignore,
    }  # fmt: skip


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
# For each format: its packer, and its quantization_config.
FORMATS = {
    "gptq": (gptq, GPTQ),
    "gptq-ordered": (gptq, {**GPTQ, "desc_act": True}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
    "auto-round": (
        awq,
        {**GPTQ, "quant_method": "auto-round", "packing_format": "auto_round:auto_awq"},
    ),
    "packed": (packed, compressed_config("pack-quantized", symmetric=False)),
    "packed-ordered": (
        packed,
        compressed_config("pack-quantized", symmetric=False, actorder="group"),
    ),
    "bytes": (bytes_, compressed_config("int-quantized")),
}


def quantized(source, kind, layers=PROJECTIONS, eight_bits="^$", **fields):
    """The checkpoint, and one of floats with the same values. The arguments are patterns."""
    pack, config = FORMATS[kind]
    stored, floats = {}, {}
    for name, weight in read_tensors(source).items():
        if re.search(layers, name):
            bits = 8 if re.search(eight_bits, name) else 4
            groups = _groups(name, weight.shape[1], kind.endswith("ordered"))
            # One expert has no need of zero points, but must get the format of the others.
            symmetric = pack is bytes_ or ".experts.1." in name
            codes, scales, zeros = _rounded(weight, groups, bits, symmetric)
            floats[name] = (codes - zeros[:, groups]) * scales[:, groups].float()
            stored[name] = None
            for suffix, tensor in pack(codes, scales, zeros, groups, bits).items():
                stored[name.removesuffix("weight") + suffix] = tensor.clone()
    return edited(source, stored, {**config, **fields}), edited(source, floats)


def _groups(name, inputs, reordered):
    """Layers that read the same activations get the same order, as they do from the tools."""
    groups = torch.arange(inputs, dtype=torch.int32) // GROUP
    reader = re.sub(r"([qkv]|gate|up|q_a|kv_a)_proj.*|w[13]\.weight", "", name)
    seeded = torch.Generator().manual_seed(sum(reader.encode()))
    return groups[torch.randperm(inputs, generator=seeded)] if reordered else groups


def _rounded(weight, groups, bits, symmetric):
    middle = 2 ** (bits - 1)
    grouped = weight[:, groups.argsort(stable=True)].unflatten(1, (-1, GROUP))
    scales = (grouped.abs().amax(2) / (middle - 1)).half()
    zeros = middle + (torch.arange(scales.numel()).view(scales.shape) % 3 - 1) * (not symmetric)
    codes = (weight / scales[:, groups]).round() + zeros[:, groups]
    return codes.clamp(0, 2 * middle - 1), scales, zeros

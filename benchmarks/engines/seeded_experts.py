"""Two published mixture-of-experts models in their real shapes, with seeded weights.

The embedding is large beside what the layers add to it, so each token keeps a direction of its own
and the routers spread the tokens over all the experts, as trained ones do.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.published_shapes import SHAPES

Kind = gguf.GGMLQuantizationType

QWEN3_30B = {**SHAPES["Qwen3-30B-A3B"], "dtype": "bfloat16", "max_position_embeddings": 40960}
GPT_OSS_20B: dict[str, Any] = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}

_SMALL_WEIGHT = 2.0**-8
_SMALL_EXPONENT = 127 - 10  # an MXFP4 scale of 2^-10


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Kind = Kind.F32
    size: float = _SMALL_WEIGHT  # of a typical value


def write_config(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_gpt_oss(folder: Path, layers: int) -> None:
    """As it is published: the experts in MXFP4, and everything else in bfloat16."""
    config = {**GPT_OSS_20B, "num_hidden_layers": layers}
    hidden, experts = config["hidden_size"], config["num_local_experts"]
    write_config(folder, config)
    torch.manual_seed(0)
    table = _floats((config["vocab_size"], hidden), 1)
    ends = {"model.embed_tokens.weight": table, "lm_head.weight": table * _SMALL_WEIGHT}
    save_file({**ends, "model.norm.weight": _floats((hidden,), 1)}, folder / "ends.safetensors")

    layer = {
        "input_layernorm.weight": _floats((hidden,), 1),
        "post_attention_layernorm.weight": _floats((hidden,), 1),
        "self_attn.sinks": _floats((config["num_attention_heads"],)),
        "mlp.router.bias": _floats((experts,)),
    }
    for name, shape in zip("qkvo", _attention_shapes(config), strict=True):
        layer[f"self_attn.{name}_proj.weight"] = _floats(shape)
        layer[f"self_attn.{name}_proj.bias"] = _floats(shape[:1])
    width = config["intermediate_size"]
    for name, outputs, inputs in (("gate_up", 2 * width, hidden), ("down", hidden, width)):
        groups, stem = (experts, outputs, inputs // 32), f"mlp.experts.{name}_proj"
        layer[f"{stem}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        layer[f"{stem}_scales"] = torch.full(groups, _SMALL_EXPONENT, dtype=torch.uint8)
        layer[f"{stem}_bias"] = _floats((experts, outputs))
    for index in range(layers):
        layer["mlp.router.weight"] = _floats((experts, hidden))
        named = {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
        save_file(named, folder / f"layer-{index:02}.safetensors")


def write_gpt_oss_gguf(path: Path, layers: int) -> None:
    """With the same types as `write_gpt_oss`, which llama.cpp's converter would keep."""
    config, hidden = GPT_OSS_20B, GPT_OSS_20B["hidden_size"]
    experts, width = config["num_local_experts"], config["intermediate_size"]
    layer = list(_gguf_layer(config, experts, width, Kind.BF16, Kind.MXFP4))
    layer += [
        _Tensor(each.name.replace(".weight", ".bias"), each.shape[:-1])
        for each in layer
        if len(each.shape) > 1
    ]
    layer += [
        _Tensor("post_attention_norm.weight", (hidden,), size=1),
        _Tensor("attn_sinks.weight", (config["num_attention_heads"],)),
    ]
    keys = _gguf_keys(config, layers, experts, width)
    keys["attention.sliding_window"] = config["sliding_window"]
    _write_gguf(path, "gpt-oss", keys, layer, Kind.BF16)


def write_qwen3_gguf(path: Path, layers: int) -> None:
    """In Q4_0, which is llama.cpp's fastest 4-bit type, with the output head in Q8_0."""
    config = QWEN3_30B
    experts, width = config["num_experts"], config["moe_intermediate_size"]
    layer = [
        *_gguf_layer(config, experts, width, Kind.Q4_0, Kind.Q4_0),
        _Tensor("ffn_norm.weight", (config["hidden_size"],), size=1),
        *(_Tensor(f"attn_{name}_norm.weight", (config["head_dim"],), size=1) for name in "qk"),
    ]
    _write_gguf(path, "qwen3moe", _gguf_keys(config, layers, experts, width), layer, Kind.Q8_0)


def _attention_shapes(config: dict[str, Any]) -> list[tuple[int, int]]:
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    return [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]


def _floats(shape: tuple[int, ...], size: float = _SMALL_WEIGHT) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-size, size)


def _gguf_layer(
    config: dict[str, Any], experts: int, width: int, attention_kind: Kind, expert_kind: Kind
) -> Iterator[_Tensor]:
    hidden = config["hidden_size"]
    yield _Tensor("attn_norm.weight", (hidden,), size=1)
    for name, shape in zip(("q", "k", "v", "output"), _attention_shapes(config), strict=True):
        yield _Tensor(f"attn_{name}.weight", shape, attention_kind)
    yield _Tensor("ffn_gate_inp.weight", (experts, hidden))
    yield _Tensor("ffn_gate_exps.weight", (experts, width, hidden), expert_kind)
    yield _Tensor("ffn_up_exps.weight", (experts, width, hidden), expert_kind)
    yield _Tensor("ffn_down_exps.weight", (experts, hidden, width), expert_kind)


def _gguf_keys(config: dict[str, Any], layers: int, experts: int, width: int) -> dict[str, Any]:
    return {
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "block_count": layers,
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "expert_count": experts,
        "expert_feed_forward_length": width,
        "expert_used_count": config["num_experts_per_tok"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
    }


def _write_gguf(
    path: Path, architecture: str, keys: dict[str, Any], layer: list[_Tensor], head_kind: Kind
) -> None:
    torch.manual_seed(0)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    for key, value in keys.items():
        add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        add(f"{architecture}.{key}", value)
    table = (keys["vocab_size"], keys["embedding_length"])
    for each in (
        _Tensor("token_embd.weight", table, head_kind, 1),
        _Tensor("output.weight", table, head_kind),
        _Tensor("output_norm.weight", table[1:], size=1),
    ):
        writer.add_tensor(each.name, _gguf_data(each), raw_dtype=each.kind)
    # The layers repeat their matrices, to be written sooner. Each has its own router.
    repeated = {each.name: _gguf_data(each) for each in layer if each.kind != Kind.F32}
    for index in range(keys["block_count"]):
        for each in layer:
            data = repeated[each.name] if each.name in repeated else _gguf_data(each)
            writer.add_tensor(f"blk.{index}.{each.name}", data, raw_dtype=each.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _gguf_data(tensor: _Tensor) -> np.ndarray:
    if tensor.kind == Kind.F32:
        return _floats(tensor.shape, tensor.size).float().numpy()
    if tensor.kind == Kind.BF16:
        return _floats(tensor.shape, tensor.size).view(torch.uint8).numpy()
    # A block is its scale, followed by its codes.
    scale = {
        Kind.MXFP4: bytes([_SMALL_EXPONENT]),
        Kind.Q4_0: np.float16(tensor.size / 8).tobytes(),
        Kind.Q8_0: np.float16(tensor.size / 128).tobytes(),
    }[tensor.kind]
    inputs, size = gguf.GGML_QUANT_SIZES[tensor.kind]
    shape = (*tensor.shape[:-1], tensor.shape[-1] // inputs, size)
    blocks = torch.randint(256, shape, dtype=torch.uint8)
    blocks[..., : len(scale)] = torch.tensor(list(scale))
    return blocks.flatten(-2).numpy()

"""GGUF files with something changed, written with the `gguf` package."""

import json
import tempfile
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

from tests.data.write_gguf import FOLDER
from tests.support.hub import downloaded
from tests.support.tiny_models import model_folder


def stored(name):
    """The metadata of one of the files in tests/data, and its tensors as (data, type)."""
    reader = gguf.GGUFReader(FOLDER / f"{name}.gguf")
    fields = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {x.name: (np.array(x.data), x.tensor_type) for x in reader.tensors}


def write(metadata, tensors, **settings):
    """Entries of None are left out. Returns the first file."""
    folder = Path(tempfile.mkdtemp(dir=model_folder("gguf")))
    writer = gguf.GGUFWriter(folder / "model.gguf", metadata["general.architecture"], **settings)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.iterdir())


def changed(name, metadata=None, tensors=None, **settings):
    fields, data = stored(name)
    return write(fields | (metadata or {}), data | (tensors or {}), **settings)


def from_published_llama(model):
    """In Q8_0, with its tokenizer."""
    folder = Path(downloaded(model))
    config, words, settings = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    vocabulary, added = words["model"]["vocab"], {x["id"] for x in words["added_tokens"]}
    metadata = {
        "general.architecture": "llama",
        "general.sampling.temp": 0.25,
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.chat_template": settings["chat_template"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.ggml.merges": words["model"]["merges"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.token_type": [3 if x in added else 1 for x in range(len(vocabulary))],
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head, tensors = config["hidden_size"] // config["num_attention_heads"] // 2, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            weight = weight.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.float().numpy(), kind)
        tensors[names.get_name(name, (".weight",))] = data, kind
    return write(metadata, tensors)

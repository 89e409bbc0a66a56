"""Reading GGUF files, without an engine."""

import json
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from backend_plugin.core.errors import PluginError
from backend_plugin.devices.reference.ops import ReferenceOps
from backend_plugin.host.gguf import blocks
from backend_plugin.host.gguf.checkpoint import FileTensor
from backend_plugin.host.gguf.file import read_header
from backend_plugin.host.gguf.folder import write_folder
from backend_plugin.host.gguf.shares import Matrix, Share
from tests.data.write_gguf import FOLDER
from tests.support.gguf_files import changed, stored, write

TYPES = gguf.GGMLQuantizationType
LLAMA = (FOLDER / "llama.gguf").read_bytes()
HEADER_BYTES = gguf.GGUFReader(FOLDER / "llama.gguf").data_offset
# With one merge, three digits become two tokens unless each digit is a word of its own.
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": ["<s>", "<|im_end|>", "<think>", "1", "2", "12", "212", "Ã", "©", "e"],
    "tokenizer.ggml.token_type": [3, 3, 4, *[1] * 7],
    "tokenizer.ggml.merges": ["1 2"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 0,
}


def refusal(path, with_tokenizer=False):
    with pytest.raises(PluginError) as raised:
        write_folder(path, with_tokenizer)
    return str(raised.value)


@pytest.mark.parametrize("kind", blocks.EXACT_TYPES)
def test_every_value_of_a_kept_type_is_exact(kind):
    generator = np.random.default_rng(0)
    values, size = blocks.block_sizes(kind)
    data = generator.integers(0, 256, (19, 512 // values, size), np.uint8)
    scales = data[..., blocks.FLOAT16_BYTES[kind]].view(np.float16)
    scales[:] = generator.normal(0, 0.01, scales.shape)
    rows = data.reshape(19, -1)
    dense = blocks.EXACT_TYPES[kind](rows, torch.float32).dense()
    assert torch.equal(dense, torch.from_numpy(gguf.dequantize(rows, TYPES[kind])))


def test_a_share_that_cuts_a_block_is_rounded():
    path, name = FOLDER / "llama-mixed.gguf", "blk.0.attn_output.weight"
    tensor = FileTensor(name, path, read_header(path).tensors[name])
    matrix = Matrix([Share(tensor, range(16, 48), range(128, 256))], padding=3)
    assert (tensor.place.type, matrix.exact_type) == ("Q4_K", None)
    expected = torch.cat([tensor.floats()[16:48, 128:], torch.zeros(3, 128)])
    dense = matrix.read(torch.float32, ReferenceOps(torch.device("cpu"))).dense()
    torch.testing.assert_close(dense, expected, rtol=0, atol=expected.abs().max() / 200)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture rwkv7. These work: llama, qwen2"),
        ({"llama.attention.clamp_kqv": 8.0}, "the unknown field attention.clamp_kqv"),
        ({"llama.block_count": None}, "no block_count"),
        ({"llama.attention.head_count": [4, 2]}, "attention.head_count"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count 8 beside heads of size 16"),
        ({"llama.rope.scaling.type": "longrope"}, "rope.scaling.type"),
        ({"llama.rope.freq_base": 100.0}, "rope_freqs.weight is not scaled like Llama 3.1's"),
    ],
)
def test_metadata_that_we_would_not_honour_is_refused(metadata, message):
    assert message in refusal(changed("llama", metadata))


def published(name, keys, tensors=None):
    """The config of a file that has a published file's keys, and a tiny one's tensors."""
    fields, data = stored(name)
    family = fields["general.architecture"]
    metadata = {"general.architecture": family} | {f"{family}.{key}": x for key, x in keys.items()}
    folder = write_folder(write(metadata, data | (tensors or {})), False)
    return json.loads((folder / "config.json").read_text())


QWEN3_CODER = {
    "block_count": 48, "context_length": 262144, "embedding_length": 2048,
    "feed_forward_length": 5472, "attention.head_count": 32, "attention.head_count_kv": 4,
    "rope.freq_base": 1e7, "attention.layer_norm_rms_epsilon": 1e-6, "expert_used_count": 8,
    "attention.key_length": 128, "attention.value_length": 128, "expert_count": 128,
    "expert_feed_forward_length": 768, "expert_shared_feed_forward_length": 0,
}  # fmt: skip
GEMMA3_4B = {
    "attention.head_count": 8, "attention.head_count_kv": 4, "attention.key_length": 256,
    "attention.sliding_window": 1024, "attention.value_length": 256, "block_count": 34,
    "context_length": 131072, "embedding_length": 2560, "feed_forward_length": 10240,
}  # fmt: skip
GEMMA3_VISION = {
    "mm.tokens_per_image": 256, "vision.attention.head_count": 16,
    "vision.attention.layer_norm_epsilon": 1e-6, "vision.block_count": 27,
    "vision.embedding_length": 1152, "vision.feed_forward_length": 4304, "vision.image_size": 896,
    "vision.num_channels": 3, "vision.patch_size": 14,
}  # fmt: skip
GEMMA3_STATED = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
GOOGLE_27B = GEMMA3_VISION | GEMMA3_STATED | {
    "context_length": 131072, "block_count": 62, "embedding_length": 5376,
    "feed_forward_length": 21504, "attention.head_count": 32, "attention.head_count_kv": 16,
    "attention.key_length": 128, "attention.value_length": 128, "rope.scaling.type": "linear",
    "rope.scaling.factor": 8.0, "attention.sliding_window": 1024,
}  # fmt: skip
OLLAMA_1B = {
    "attention.head_count": 4, "attention.head_count_kv": 1, "attention.key_length": 256,
    "attention.layer_norm_rms_epsilon": 1e-6, "attention.sliding_window": 512,
    "attention.value_length": 256, "block_count": 26, "context_length": 32768,
    "embedding_length": 1152, "feed_forward_length": 6912, "final_logit_softcapping": 30.0,
    "rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4,
}  # fmt: skip
ENCODER = dict.fromkeys(
    ["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"], (np.ones(4, np.float32), TYPES.F32)
)


def test_qwen3_coder_has_a_shared_expert_of_no_size():
    assert published("qwen3-moe", QWEN3_CODER)["moe_intermediate_size"] == 768
    with pytest.raises(PluginError, match="expert_shared_feed_forward_length set to 768"):
        published("qwen3-moe", QWEN3_CODER | {"expert_shared_feed_forward_length": 768})


@pytest.mark.parametrize(
    ("keys", "tensors", "factor"),
    [
        pytest.param(GOOGLE_27B, {}, 8, id="Google's QAT"),
        pytest.param(GEMMA3_4B | GEMMA3_VISION, ENCODER, 8, id="Ollama's 4B"),
        pytest.param(GEMMA3_4B, {}, 8, id="without its encoder"),
        pytest.param(GEMMA3_4B | {"context_length": 8192}, ENCODER, 8, id="a shortened context"),
        pytest.param(GOOGLE_27B | {"rope.scaling.factor": 2.0}, {}, 2, id="a factor of its own"),
        pytest.param(OLLAMA_1B, {}, None, id="Ollama's 1B"),
        pytest.param(GEMMA3_4B | GEMMA3_STATED, {}, None, id="llama.cpp's, without scaling"),
    ],
)
def test_gemma3_gets_the_settings_of_its_original_from_any_converter(keys, tensors, factor):
    config = published("gemma3", keys, tensors)
    scaling = {"rope_type": "linear", "factor": factor} if factor else {"rope_type": "default"}
    assert config["rope_parameters"] == {
        "full_attention": {"rope_theta": 1e6, **scaling},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    }
    assert config["rms_norm_eps"] == pytest.approx(1e-6)
    assert "final_logit_softcapping" not in config


def test_ollamas_names_for_the_bases_of_rope_are_read():
    bases = {"rope.global.freq_base": 5e5, "rope.local.freq_base": 5e3}
    rope = published("gemma3", OLLAMA_1B | bases)["rope_parameters"]
    assert [x["rope_theta"] for x in rope.values()] == [5e5, 5e3]


def test_early_files_of_qwen_moe_take_the_experts_sizes_from_their_tensors():
    keys = [f"qwen2moe.expert{x}_feed_forward_length" for x in ("", "_shared")]
    folder = write_folder(changed("qwen2-moe", dict.fromkeys(keys)), False)
    config = json.loads((folder / "config.json").read_text())
    assert (config["moe_intermediate_size"], config["shared_expert_intermediate_size"]) == (64, 32)


def test_a_tensor_of_an_unknown_name_or_type_is_refused_by_both(tmp_path):
    norm = stored("llama")[1]["output_norm.weight"]
    for name in ("blk.0.attn_gate.weight", "blk.1.attn_norm.weight", "blk.0.attn_q.scale"):
        assert f"a tensor {name}, for which" in refusal(changed("llama", tensors={name: norm}))
    integers = {"output_norm.weight": (np.zeros(64, np.int32), TYPES.I32)}
    assert "type I32, which the tensor output_norm" in refusal(changed("llama", tensors=integers))
    entry = b"output_norm.weight" + struct.pack("<IQ", 1, 64)
    (path := tmp_path / "a.gguf").write_bytes(LLAMA.replace(entry + b"\0", entry + b"\xee"))
    assert "type number 238, which the tensor output_norm.weight has" in refusal(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is not a GGUF file"),
        (LLAMA[:200], "it ends within its header"),
        (LLAMA[:-100], "it ends within its tensor blk.0.ffn_up.weight"),
        (struct.pack("<4sIQQQcIIQ", b"GGUF", 3, 0, 1, 1, b"a", 9, 0, 2**60), "and the limit is"),
    ],
    ids=["empty", "pointer", "header", "tensors", "array"],
)
def test_a_broken_download_is_refused(tmp_path, content, message):
    (path := tmp_path / "a.gguf").write_bytes(content)
    assert message in refusal(path)


@settings(max_examples=150)
@given(st.dictionaries(st.integers(0, HEADER_BYTES), st.integers(0, 255), min_size=1, max_size=3))
def test_any_damage_to_a_header_gives_a_config_or_a_clear_error(tmp_path_factory, damage):
    content = bytes(damage.get(place, byte) for place, byte in enumerate(LLAMA))
    (path := tmp_path_factory.getbasetemp() / "damaged.gguf").write_bytes(content)
    with suppress(PluginError):
        config = json.loads((write_folder(path, False) / "config.json").read_text())
        assert config["model_type"] == "llama"


@pytest.mark.parametrize(
    ("splitting", "text", "tokens"),
    [
        ("llama-bpe", "1212", [0, 5, 3, 4]),
        ("llama-bpe", "212<think>", [0, 6, 2]),
        ("qwen2", "12e\N{COMBINING ACUTE ACCENT}", [3, 4, 7, 8]),
        ("smollm", "12<|im_end|>", [3, 4, 1]),
    ],
)
def test_text_is_split_as_the_files_pre_tokenizer_does(splitting, text, tokens):
    folder = write_folder(changed("llama", VOCABULARY | {"tokenizer.ggml.pre": splitting}), True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.encode(text) == tokens
    assert tokenizer.decode([1, 2], skip_special_tokens=True) == "<think>"
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [0, 1]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tokenizer.ggml.model": "llama"}, "(SentencePiece)"),
        ({"tokenizer.ggml.pre": "tekken"}, "pre-tokenizer of this GGUF file (tekken)"),
        ({"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.merges": ["3 4"]}, "is damaged"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_asks_for_the_original(metadata, message):
    error = refusal(changed("llama", VOCABULARY | metadata), with_tokenizer=True)
    assert message in error
    assert "Add --tokenizer" in error

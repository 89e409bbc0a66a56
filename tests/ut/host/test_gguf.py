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
from backend_plugin.host.gguf.checkpoint import GgufCheckpoint
from backend_plugin.host.gguf.file import read_header
from backend_plugin.host.gguf.folder import write_folder
from backend_plugin.host.gguf.shares import Matrix, Share
from backend_plugin.host.gguf.tensor import FileTensor, Tiles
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


def contents(path):
    """The config, and the floats that a model would load."""
    config = json.loads((write_folder(path, False) / "config.json").read_text())
    checkpoint = GgufCheckpoint(path, config.pop("gguf_tensors"), config)
    tensors = (pair for name in checkpoint.tensors for pair in checkpoint.floats(name))
    return config, {name: x.tolist() for name, x in tensors}


def test_ollamas_qwen35_is_the_same_model():
    keys = {
        "block_count": 2, "nextn_predict_layers": None, "attention.recurrent_layers": None,
        "attention.head_count_kv": [0, 2], "rope.dimension_sections": [11, 11, 10],
        "mrope_sections": [11, 11, 10], "rope.mrope_section": [11, 11, 10],
        "rope.mrope_interleaved": True, "ssm.v_head_reordered": True, "vision.block_count": 24,
        "image_token_id": 70, "vision_start_token_id": 68, "vision_end_token_id": 69,
    }  # fmt: skip
    fields, data = stored("qwen35")
    tensors = {
        name.replace("blk.2.", "mtp.layers.0.").replace("ssm_dt.bias", "ssm_dt"): x
        for name, x in data.items()
    }
    path = write(fields | {f"qwen35.{key}": x for key, x in keys.items()}, tensors | ENCODER)
    assert contents(path) == contents(FOLDER / "qwen35.gguf")


def test_ollamas_gemma4_is_the_same_model():
    data = stored("gemma4-moe")[1]
    tensors = dict(ENCODER)
    for layer in ("blk.0", "blk.1"):
        both, scale = f"{layer}.ffn_gate_up_exps.weight", f"{layer}.ffn_down_exps.scale"
        tensors |= {both: None, scale: None, f"{layer}.ffn_gate_inp.per_expert_scale": data[scale]}
        for part, half in zip(("gate", "up"), np.split(data[both][0], 2, 1), strict=True):
            tensors[f"{layer}.ffn_{part}_exps.weight"] = half.copy(), data[both][1]
    path = changed("gemma4-moe", {"gemma4.vision.block_count": 27}, tensors)
    assert contents(path) == contents(FOLDER / "gemma4-moe.gguf")


def test_gemma4_26b_gets_the_settings_of_its_original():
    keys = {
        "block_count": 30, "context_length": 262144, "embedding_length": 2816,
        "feed_forward_length": 2112, "attention.head_count": 16,
        "attention.head_count_kv": [8, 8, 8, 8, 8, 2] * 5, "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4, "attention.layer_norm_rms_epsilon": 1e-6, "expert_count": 128,
        "expert_used_count": 8, "attention.key_length": 512, "attention.value_length": 512,
        "final_logit_softcapping": 30.0, "attention.sliding_window": 1024,
        "attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0,
        "attention.sliding_window_pattern": [*[True] * 5, False] * 5,
        "attention.key_length_swa": 256, "attention.value_length_swa": 256,
        "expert_feed_forward_length": 704, "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
    }  # fmt: skip
    divisors = np.array([1] * 64 + [1e30] * 192, np.float32), TYPES.F32
    config = published("gemma4-moe", keys, {"rope_freqs.weight": divisors})
    expected = {
        "num_experts": 128, "top_k_experts": 8, "head_dim": 256, "global_head_dim": 512,
        "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True,
    }  # fmt: skip
    assert {name: config[name] for name in expected} == expected
    assert config["rope_parameters"]["full_attention"]["partial_rotary_factor"] == 0.25


def test_keys_and_values_of_a_layer_that_shares_a_cache_are_left_out():
    data = stored("gemma4")[1]
    unused = {
        f"blk.2.attn_{x}.weight": data[f"blk.0.attn_{x}.weight"] for x in ("k", "k_norm", "v")
    }
    assert contents(changed("gemma4", tensors=unused)) == contents(FOLDER / "gemma4.gguf")


def test_the_projections_of_a_delta_net_may_be_apart():
    """Files have them so, unless the converter is recent."""
    data, tensors = stored("qwen35")[1], {}
    for joined, parts, first in [
        ("attn_qkv_gate", ("attn_qkv", "attn_gate"), 512),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 12),
    ]:
        rows, kind = data[f"blk.0.{joined}.weight"]
        tensors[f"blk.0.{joined}.weight"] = None
        for part, own in zip(parts, np.split(rows, [first]), strict=True):
            tensors[f"blk.0.{part}.weight"] = own, kind
    assert contents(changed("qwen35", tensors=tensors)) == contents(FOLDER / "qwen35.gguf")


def test_early_files_of_qwen3_next_keep_each_key_heads_rows_together():
    data = stored("qwen3-next")[1]
    (mixed, kind), (gate, _) = data["blk.0.attn_qkv.weight"], data["blk.0.attn_gate.weight"]
    halves = [np.split(section, 2) for section in (*np.split(mixed, [32, 64]), gate)]
    rows = np.concatenate([section[head] for head in range(2) for section in halves])
    tensors = dict.fromkeys(["blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"])
    path = changed("qwen3-next", tensors=tensors | {"blk.0.ssm_in.weight": (rows, kind)})
    assert contents(path) == contents(FOLDER / "qwen3-next.gguf")


@pytest.mark.parametrize(("kind", "exact_type"), [("Q8_0", "Q8_0"), ("Q5_0", None)])
def test_each_rank_reads_its_own_value_heads_from_every_tile(kind, exact_type):
    name = "blk.0.ssm_out.weight"
    path = FOLDER / ("qwen35.gguf" if kind == "Q8_0" else "qwen35-moe.gguf")
    tensor = FileTensor(name, path, read_header(path).tensors[name], column_tiles=Tiles(3, 32))
    half = tensor.shape[1] // 2
    matrix = Matrix([Share(tensor, range(64), range(half, 2 * half))])
    assert (tensor.place.type, matrix.exact_type) == (kind, exact_type)
    dense = matrix.read(torch.float32, ReferenceOps(torch.device("cpu"))).dense()
    expected = tensor.floats()[:, half:][:, matrix.input_order]
    torch.testing.assert_close(dense, expected, rtol=0, atol=expected.abs().max() / 200)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("qwen35", "ssm.v_head_reordered", False, "ssm.v_head_reordered set to False"),
        ("qwen35", "ssm.group_count", 5, "does not fit ssm.group_count"),
        ("qwen35", "ssm.state_size", 32, "but the file's metadata implies"),
        ("qwen35", "rope.dimension_count", 64, "beside heads of size 32"),
        ("qwen35", "nextn_predict_layers", 3, "nextn_predict_layers"),
        ("qwen35", "attention.recurrent_layers", [True], "1 values of attention.recurrent_layers"),
        ("gemma4", "attention.head_count_kv", [2, 1, 2, 1], "attention.head_count_kv set to"),
        ("gemma4", "feed_forward_length", [64, 64, 64, 128], "feed_forward_length set to"),
        ("gemma4", "attention.shared_kv_layers", 3, "attention.shared_kv_layers set to 3"),
        ("gemma4", "attention.sliding_window_pattern", [True] * 4, "window in the last layer"),
        ("gemma4", "rope.dimension_count_swa", 8, "beside heads of size 16"),
        ("gemma4", "rope.scaling.factor", 2.0, "is not like Gemma 4's"),
        ("gemma4", "expert_count", 4, "no expert_used_count"),
    ],
)
def test_layers_that_the_model_could_not_have_are_refused(name, key, value, message):
    assert message in refusal(changed(name, {f"{name}.{key}": value}))


def test_a_state_that_would_grow_is_refused():
    path = changed("qwen35", tensors={"blk.0.ssm_a": (np.ones(12, np.float32), TYPES.F32)})
    with pytest.raises(PluginError, match="must hold only negative numbers"):
        contents(path)


@pytest.mark.parametrize("model", ["gemma4", "llama"], ids=["llama.cpp's", "Ollama's"])
def test_gemma4_merges_characters_and_spells_unknown_ones_in_bytes(model):
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    metadata = {
        "model": model, "pre": "gemma4", "bos_token_id": 0, "eos_token_ids": [0],
        "tokens": ["<bos>", "<turn|>", space, "a", f"{space}a", "<0xC3>", "<0xA9>"],
        "token_type": [3, 3, 1, 1, 1, 6, 6], "merges": [f"{space} a"],
    }  # fmt: skip
    path = changed("gemma4", {f"tokenizer.ggml.{key}": x for key, x in metadata.items()})
    tokenizer = AutoTokenizer.from_pretrained(folder := write_folder(path, True))
    assert tokenizer.encode("a aé<turn|>") == [0, 3, 4, 5, 6, 1]
    assert tokenizer.decode([4, 5, 6, 1], skip_special_tokens=True) == " aé"
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [0, 1]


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
        ("qwen35", "1e\N{COMBINING ACUTE ACCENT}", [3, 7, 8]),
        ("tekken", "12e", [0, 3, 4, 9]),
        ("smollm", "12<|im_end|>", [3, 4, 1]),
    ],
)
def test_text_is_split_as_the_files_pre_tokenizer_does(splitting, text, tokens):
    # transformers may choose a tokenizer's class by the model's type.
    name = {"qwen35": "qwen35", "tekken": "mistral3"}.get(splitting, "llama")
    folder = write_folder(changed(name, VOCABULARY | {"tokenizer.ggml.pre": splitting}), True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.encode(text) == tokens
    assert tokenizer.decode([1, 2], skip_special_tokens=True) == "<think>"
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [0, 1]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tokenizer.ggml.model": "llama"}, "(SentencePiece)"),
        ({"tokenizer.ggml.pre": "falcon"}, "pre-tokenizer of this GGUF file (falcon)"),
        ({"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.merges": ["3 4"]}, "is damaged"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_asks_for_the_original(metadata, message):
    error = refusal(changed("llama", VOCABULARY | metadata), with_tokenizer=True)
    assert message in error
    assert "Add --tokenizer" in error

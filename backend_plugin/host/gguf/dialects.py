"""Restates a header as llama.cpp's converter writes it today for the text model alone.

Ollama has a converter of its own, which also wrote Google's QAT files. It leaves out what Ollama
takes for granted, and puts a model's image and audio encoders in the same file.
"""

import re
from collections.abc import Callable
from typing import Any

from backend_plugin.host.gguf.file import Header, TensorPlace

# Keys are without the architecture's name.
_Keys = dict[str, Any]
_Tensors = dict[str, TensorPlace]

_ENCODER_KEYS = ("audio.", "mm.", "vision.")
_ENCODER_TENSORS = ("a.", "mm.", "model.vision_tower.", "v.")
_ENCODER_TOKENS = ("image_token_id", "vision_end_token_id", "vision_start_token_id")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_SCALED_GEMMA3_CONTEXT = 131072


def in_standard_form(header: Header) -> Header:
    name = str(header.metadata.get("general.architecture"))
    if name not in _RESTATERS:
        return header
    keys, tensors = header.own_keys(), dict(header.tensors)
    _RESTATERS[name](keys, tensors)
    others = {key: x for key, x in header.metadata.items() if not key.startswith(f"{name}.")}
    return Header(others | {f"{name}.{key}": x for key, x in keys.items()}, tensors)


def _gemma3(keys: _Keys, tensors: _Tensors) -> None:
    has_encoder = _drop_encoders(keys, tensors)
    # Ollama's converter wrote Gemma 2's cap beside this key, although Gemma 3 has no cap.
    if "rope.global.freq_base" in keys and keys.get("final_logit_softcapping") == 30:
        del keys["final_logit_softcapping"]
    has_own_names = "rope.global.freq_base" in keys or "rope.local.freq_base" in keys
    _rename(keys, "rope.global.freq_base", "rope.freq_base")
    _rename(keys, "rope.local.freq_base", "rope.freq_base_swa")
    if not has_encoder and not has_own_names and "attention.layer_norm_rms_epsilon" in keys:
        return  # This is llama.cpp's file, in which no scaling means none.
    keys.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    keys.setdefault("rope.freq_base", 1e6)
    # The models from 4B up scale their positions. Only they see images, or have a long context.
    context = keys.get("context_length")
    is_large = has_encoder or (type(context) is int and context >= _SCALED_GEMMA3_CONTEXT)
    if is_large and keys.get("rope.scaling.type", "linear") == "linear":
        keys.setdefault("rope.scaling.factor", 8.0)


def _qwen2_moe(keys: _Keys, tensors: _Tensors) -> None:
    """The first files of Qwen1.5-MoE are older than the keys for the experts' sizes."""
    for key, name in [
        ("expert_feed_forward_length", "blk.0.ffn_down_exps.weight"),
        ("expert_shared_feed_forward_length", "blk.0.ffn_down_shexp.weight"),
    ]:
        if name in tensors:
            keys.setdefault(key, tensors[name].shape[-1])


def _gemma4(keys: _Keys, tensors: _Tensors) -> None:
    _drop_encoders(keys, tensors)
    _rename_endings(tensors, ".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")


def _delta_net(keys: _Keys, tensors: _Tensors) -> None:
    _drop_encoders(keys, tensors)
    _drop(keys, _ENCODER_TOKENS)
    _drop_mtp_layers(keys, tensors)
    _rename_endings(tensors, ".ssm_dt", ".ssm_dt.bias")
    # Ollama lists the KV heads of every layer, with 0 for a recurrent one.
    heads = keys.get("attention.head_count_kv")
    if isinstance(heads, list) and len(counts := set(heads) - {0}) == 1:
        keys["attention.head_count_kv"] = counts.pop()
        keys.setdefault("attention.recurrent_layers", [count == 0 for count in heads])
    recurrent, layers = keys.get("attention.recurrent_layers"), keys.get("block_count")
    if isinstance(recurrent, list) and type(layers) is int:
        keys["attention.recurrent_layers"] = recurrent[:layers]


def _drop_mtp_layers(keys: _Keys, tensors: _Tensors) -> None:
    """They only draft tokens. llama.cpp counts them as the model's last layers."""
    _drop(tensors, ("mtp.",))
    total, extra = keys.get("block_count"), keys.get("nextn_predict_layers")
    if type(total) is int and type(extra) is int and 0 <= extra < total:
        keys["block_count"] = total - keys.pop("nextn_predict_layers")
        for name in list(tensors):
            if (match := _LAYER.match(name)) and total - extra <= int(match[1]) < total:
                del tensors[name]


def _drop_encoders(keys: _Keys, tensors: _Tensors) -> bool:
    """Returns whether there was any trace of one."""
    return _drop(keys, _ENCODER_KEYS) | _drop(tensors, _ENCODER_TENSORS)


def _drop(entries: dict[str, Any], prefixes: tuple[str, ...]) -> bool:
    names = [name for name in entries if name.startswith(prefixes)]
    for name in names:
        del entries[name]
    return bool(names)


def _rename(entries: dict[str, Any], old: str, new: str) -> None:
    """If the file has both, the old name stays, and is refused later."""
    if old in entries and new not in entries:
        entries[new] = entries.pop(old)


def _rename_endings(tensors: _Tensors, old: str, new: str) -> None:
    for name in [name for name in tensors if name.endswith(old)]:
        _rename(tensors, name, name.removesuffix(old) + new)


_RESTATERS: dict[str, Callable[[_Keys, _Tensors], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "qwen2moe": _qwen2_moe,
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _delta_net),
}

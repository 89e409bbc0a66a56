"""Translates a GGUF file's metadata into the config that transformers would have for the model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.gguf.derived import Source
from backend_plugin.host.gguf.families import FAMILIES, MIXTRAL, OPTIONAL, REQUIRED, Family
from backend_plugin.host.gguf.file import Header
from backend_plugin.host.gguf.rope import ROPE_DIVISORS, llama3_rope, scaling_of, stated_rope
from backend_plugin.host.quantization.fields import field_problems, refuse_problems, shown


def model_config(header: Header, read: Callable[[str], torch.Tensor]) -> dict[str, Any]:
    """`read` returns a tensor of the file by its name."""
    architecture, given = str(header.metadata.get("general.architecture")), header.own_keys()
    family = _family(architecture, given)
    settings = {**REQUIRED, **OPTIONAL, **family.required, **family.optional}
    required = [key for key in {**REQUIRED, **family.required} if key not in family.optional]
    problems = list(field_problems(given, {key: x.field for key, x in settings.items()}))
    problems += [f"no {key}" for key in required if key not in given]
    problems += [f"no {name}" for name in ["token_embd.weight"] if name not in header.tensors]
    refuse_problems("GGUF", problems)

    config = {name: given[key] for key, (name, _) in settings.items() if name and key in given}
    heads = config["num_attention_heads"]
    head_size = config.setdefault("head_dim", config["hidden_size"] // heads)
    refuse_problems("GGUF", list(_related_problems(family, given, head_size)))
    rope = stated_rope(given)
    if ROPE_DIVISORS in header.tensors:
        rope = (family.divided_rope or llama3_rope)(rope, read(ROPE_DIVISORS), head_size)
    config = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "gguf_architecture": architecture,
        "dtype": "bfloat16",
        "num_key_value_heads": heads,
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        # transformers' defaults are those of one published model.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **family.fixed,
        **config,
    }
    return config | (family.derive(Source(given, header.tensors, config)) if family.derive else {})


def _family(architecture: str, given: Mapping[str, Any]) -> Family:
    if architecture not in FAMILIES:
        raise UnsupportedError(
            f"GGUF files of the architecture {shown(architecture)}",
            f"These work: {', '.join(FAMILIES)}. For another model, serve its original checkpoint "
            "with --quantization int8 or int4.",
        )
    has_experts = architecture == "llama" and given.get("expert_count")
    return MIXTRAL if has_experts else FAMILIES[architecture]


def _related_problems(family: Family, given: Mapping[str, Any], head_size: int) -> Iterator[str]:
    for key in ("attention.value_length", "rope.dimension_count"):
        # A family that requires the key reads it, and so it may differ.
        if key not in family.required and given.get(key, head_size) != head_size:
            yield f"{key} {given[key]} beside heads of size {head_size}"
    if "rope.scaling.factor" not in given and scaling_of(given) != "none":
        yield "no rope.scaling.factor"

"""Translates a GGUF file's settings of RoPE into transformers' `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from backend_plugin.core.errors import UnsupportedError

# Llama 3.1 and later, and Gemma 4, store a divisor for each frequency of RoPE in this tensor.
ROPE_DIVISORS = "rope_freqs.weight"
# Gemma 4 stops a frequency from turning with a divisor of 1e30.
_STOPPING_DIVISOR = 1e20


def scaling_of(given: Mapping[str, Any]) -> str:
    return given.get("rope.scaling.type", "linear" if "rope.scaling.factor" in given else "none")


def stated_rope(given: Mapping[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": given.get("rope.freq_base", 1e4)}
    if (kind := scaling_of(given)) != "none":
        rope.update(rope_type=kind, factor=given["rope.scaling.factor"])
    if kind == "yarn":
        trained = given.get("rope.scaling.original_context_length", given["context_length"])
        rope["original_max_position_embeddings"] = trained
    return rope


def llama3_rope(plain: dict[str, Any], divisors: torch.Tensor, head_size: int) -> dict[str, Any]:
    """vLLM computes the divisors from settings, so find the settings that give the file's."""
    turns_per_token = plain["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size) / math.tau
    factor = divisors.max().item()
    is_usable = plain["rope_type"] == "default" and divisors.shape == turns_per_token.shape
    for trained in (2**power for power in (13, *range(4, 21)) if is_usable):
        # A frequency is kept if it turns 4 times within the trained length, and divided if once.
        kept = ((trained * turns_per_token - 1) / 3).clamp(0, 1)
        if torch.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-3):
            return plain | {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": trained,
            }
    raise UnsupportedError(
        f"a GGUF file whose {ROPE_DIVISORS} is not scaled like Llama 3.1's",
        "Serve the model's original checkpoint.",
    )


def proportional_rope(
    plain: dict[str, Any], divisors: torch.Tensor, head_size: int
) -> dict[str, Any]:
    """Gemma 4's full attention turns only its highest frequencies."""
    turning = int((divisors == 1).sum())
    is_usable = plain["rope_type"] == "default" and divisors.shape == (head_size // 2,)
    if not is_usable or not turning or not (divisors[turning:] > _STOPPING_DIVISOR).all():
        raise UnsupportedError(
            f"a GGUF file whose {ROPE_DIVISORS} is not like Gemma 4's",
            "Serve the model's original checkpoint.",
        )
    return plain | {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}


def window_rope(given: Mapping[str, Any]) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": given.get("rope.freq_base_swa", 1e4)}

"""OLMo-Hybrid's gated delta net. Before vLLM 0.35 it shares nothing with Qwen's, and is refused."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.models.olmo_hybrid import OlmoHybridModel

from backend_plugin.compat.patching import rebind
from backend_plugin.host.layers.base import substitute
from backend_plugin.host.layers.recurrent import PluginGatedDeltaNet

_NORM_NAMES = {
    "attention_layer_norm": "input_layernorm",
    "feedforward_layer_norm": "post_attention_layernorm",
}
_CONVOLUTIONS = ("q_conv1d", "k_conv1d", "v_conv1d")

original_load_weights = OlmoHybridModel.load_weights


class PluginOlmoGatedDeltaNet(PluginGatedDeltaNet, OlmoHybridGatedDeltaNetAttention):
    """OLMo's class builds its own projections, which then work as Qwen's do."""


def _as_vllm_expects(
    weights: Iterable[tuple[str, Tensor]], key_width: int
) -> Iterator[tuple[str, Tensor]]:
    """Rename the norms, and cut each convolution anew where the keys and the values begin."""
    convolutions: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in weights:
        parts = name.split(".")
        if parts[-1] == "weight" and parts[-2] in _CONVOLUTIONS:
            layer = ".".join(parts[:-2])
            pieces = convolutions[layer]
            pieces[parts[-2]] = tensor
            if len(pieces) == len(_CONVOLUTIONS):
                whole = torch.cat([pieces[kind] for kind in _CONVOLUTIONS])
                names = (f"{layer}.{kind}.weight" for kind in _CONVOLUTIONS)
                yield from zip(names, whole.tensor_split((key_width, 2 * key_width)), strict=True)
        else:
            yield ".".join(_NORM_NAMES.get(part, part) for part in parts), tensor


def _load_weights(self: OlmoHybridModel, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
    key_width = self.config.linear_num_key_heads * self.config.linear_key_head_dim
    loaded: set[str] = original_load_weights(self, _as_vllm_expects(weights, key_width))
    return loaded


def accept_saved_weights() -> None:
    rebind("olmo_hybrid_saved_weights", OlmoHybridModel, load_weights=_load_weights)


def register_olmo_hybrid() -> None:
    substitute(OlmoHybridGatedDeltaNetAttention, PluginOlmoGatedDeltaNet)
    accept_saved_weights()

"""A GGUF file's tensors, with the names and the values that transformers has for them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.host.gguf.blocks import as_floats, block_sizes
from backend_plugin.host.gguf.file import TensorPlace, parts_of
from backend_plugin.host.gguf.layout import in_original_layout
from backend_plugin.host.gguf.names import original_name
from backend_plugin.host.gguf.rope import ROPE_DIVISORS
from backend_plugin.host.gguf.tensor import FileTensor

_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")
# These models' norms add 1 to their weights, and so has the converter.
_WITH_SHIFTED_NORMS = ("gemma", "gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
_KEYS_AND_VALUES = ("attn_k.weight", "attn_k_norm.weight", "attn_v.weight")


def no_place_for(name: str) -> PluginError:
    return PluginError(f"The GGUF file has a tensor {name}, for which the model has no place.")


class GgufCheckpoint:
    """`tensors` has transformers' names. The experts of a layer share one, without an index."""

    def __init__(self, path: Path, places: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self.tensors: dict[str, FileTensor] = {}
        self._config, parts = config, parts_of(path)
        for name, fields in places.items():
            if name != ROPE_DIVISORS:
                place = TensorPlace(*fields)
                self._add(FileTensor(name, parts[place.part], place))

    def find(self, name: str) -> FileTensor | None:
        """Unlike `tensors`, this knows that some of Gemma 4's layers take keys as values."""
        match = re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.v_proj\.weight", name)
        if match and self._config.get("attention_k_eq_v"):
            is_full = self._config["layer_types"][int(match[1])] == "full_attention"
            name = name.replace("v_proj", "k_proj") if is_full else name
        return self.tensors.get(name)

    def floats(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """What a checkpoint of floats would hold in place of one of `tensors`."""
        tensor = self.tensors[name]
        if ".experts." in name:
            for expert in range(tensor.place.shape[0]):
                yield name.replace(".experts.", f".experts.{expert}."), tensor.floats(expert)
        elif name.endswith("shared_expert_gate.weight"):
            yield name, tensor.floats().view(1, -1)
        elif name.endswith("conv1d.weight"):
            yield name, tensor.floats().unsqueeze(1)
        elif name.endswith("A_log"):
            yield name, _log_of_decay(tensor)
        elif name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight"):
            is_shifted = self._config["model_type"] in _WITH_SHIFTED_NORMS
            yield name, tensor.floats() - int(is_shifted)
        else:
            yield name, tensor.floats()

    def refuse_unreadable_types(self) -> None:
        for tensor in {x.place.type: x for x in self.tensors.values()}.values():
            try:
                as_floats(
                    np.zeros((1, block_sizes(tensor.place.type)[1]), np.uint8), tensor.place.type
                )
            except NotImplementedError:
                raise UnsupportedError(
                    f"the GGUF type {tensor.place.type}, which the tensor {tensor.name} has",
                    "Use a file of another type, such as Q4_K_M.",
                ) from None

    def _add(self, stored: FileTensor) -> None:
        match, layers = _IN_LAYER.fullmatch(stored.name), self._config["num_hidden_layers"]
        layer, inner = (int(match[1]), match[2]) if match else (None, stored.name)
        if layer is not None:
            if layer >= layers:
                raise no_place_for(stored.name)
            # Gemma 4's checkpoints keep these for layers that read another layer's cache.
            is_sharing = layer >= layers - self._config.get("num_kv_shared_layers", 0)
            if is_sharing and inner in _KEYS_AND_VALUES:
                return
        for part, tensor in in_original_layout(inner, stored, self._config):
            name = original_name(self._config["model_type"], layer, part)
            if name is None or name in self.tensors:
                raise no_place_for(stored.name)
            self.tensors[name] = tensor


def _log_of_decay(tensor: FileTensor) -> Tensor:
    """The converter has stored -exp(A_log)."""
    if not ((values := tensor.floats()) <= 0).all():
        raise PluginError(
            f"The tensor {tensor.name} of {tensor.path} must hold only negative numbers. Download "
            "or write the file again."
        )
    return values.neg().log()

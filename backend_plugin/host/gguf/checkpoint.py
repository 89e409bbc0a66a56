"""A GGUF file's tensors, with the names and the layout that transformers has for them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.host.gguf.blocks import FLOAT_TYPES, Rows, as_floats, block_sizes
from backend_plugin.host.gguf.config import ROPE_DIVISORS
from backend_plugin.host.gguf.file import TensorPlace, parts_of, read_rows

_OUTER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_PROJECTIONS = ("gate", "up", "down")
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in _PROJECTIONS},
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in _PROJECTIONS},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_NAMES_BY_MODEL_TYPE = {
    "gemma2": _GEMMA_NORMS,
    "gemma3_text": _GEMMA_NORMS,
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.w1",
        "ffn_down_exps": "block_sparse_moe.experts.w2",
        "ffn_up_exps": "block_sparse_moe.experts.w3",
    },
}
_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(\w+)\.(weight|bias)")


@dataclass(frozen=True)
class FileTensor:
    name: str  # in the file
    path: Path
    place: TensorPlace
    # For Llama, the converter pairs each row in the first half of a head with one in the second.
    paired_head_size: int = 0

    @property
    def is_quantized(self) -> bool:
        return self.place.type not in FLOAT_TYPES

    def rows(self, rows: range) -> Rows:
        stored = read_rows(self.path, self.place, rows)
        return self._unpaired(stored) if len(self.place.shape) > 1 else stored

    def floats(self, expert: int | None = None) -> Tensor:
        """The whole tensor, or one matrix of three dimensions."""
        shape = self.place.shape if expert is None else self.place.shape[1:]
        count = math.prod(shape[:-1])
        first = count * (expert or 0)
        values = as_floats(self.rows(range(first, first + count)), self.place.type).view(shape)
        return values if len(shape) > 1 else self._unpaired(values)

    def _unpaired(self, rows: Any) -> Any:
        if not self.paired_head_size:
            return rows
        order = np.arange(len(rows)).reshape(-1, self.paired_head_size // 2, 2)
        return rows[order.swapaxes(1, 2).flatten()]


def no_place_for(name: str) -> PluginError:
    return PluginError(f"The GGUF file has a tensor {name}, for which the model has no place.")


class GgufCheckpoint:
    """`tensors` has transformers' names. The experts of a layer share one, without an index."""

    def __init__(self, path: Path, places: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self.tensors: dict[str, FileTensor] = {}
        self._model_type, parts = config["model_type"], parts_of(path)
        for name, fields in places.items():
            if name != ROPE_DIVISORS:
                place = TensorPlace(*fields)
                tensor = FileTensor(name, parts[place.part], place)
                self.tensors[self._renamed(name, config)] = self._with_pairing(tensor, config)

    def floats(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """What a checkpoint of floats would hold in place of one of `tensors`."""
        tensor = self.tensors[name]
        if ".experts." in name:
            for expert in range(tensor.place.shape[0]):
                yield name.replace(".experts.", f".experts.{expert}."), tensor.floats(expert)
        elif name.endswith("shared_expert_gate.weight"):
            yield name, tensor.floats().view(1, -1)
        elif self._model_type.startswith("gemma") and name.endswith("norm.weight"):
            yield name, tensor.floats() - 1  # Gemma's norms add 1, and so has the converter.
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

    def _renamed(self, name: str, config: Mapping[str, Any]) -> str:
        match = _NAME.fullmatch(name)
        layer, stem, kind = match.groups() if match else (None, "", "")
        inner = _LAYER_NAMES | _NAMES_BY_MODEL_TYPE.get(self._model_type, {})
        if layer is None and stem in _OUTER_NAMES:
            return f"{_OUTER_NAMES[stem]}.{kind}"
        if layer is not None and stem in inner and int(layer) < config["num_hidden_layers"]:
            return f"model.layers.{layer}.{inner[stem]}.{kind}"
        raise no_place_for(name)

    def _with_pairing(self, tensor: FileTensor, config: Mapping[str, Any]) -> FileTensor:
        is_rotated = re.search(r"\.attn_[qk]\.", tensor.name)
        if self._model_type not in ("llama", "mixtral") or not is_rotated:
            return tensor
        if (head_size := config["head_dim"]) % 2 or tensor.place.shape[0] % head_size:
            raise PluginError(
                f"The GGUF file's {tensor.name} has the shape {tensor.place.shape}, which does not "
                f"fit heads of size {head_size}."
            )
        return replace(tensor, paired_head_size=head_size)

"""Undoes how llama.cpp's converter joins tensors, and reorders their rows and columns."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from backend_plugin.core.errors import PluginError
from backend_plugin.host.gguf.tensor import FileTensor, Tiles

_Parts = dict[str, FileTensor]

_HALVES = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_WITH_PAIRED_ROWS = ("llama", "mistral3")
_WITH_TILED_HEADS = ("qwen35", "qwen35moe")


def in_original_layout(
    name: str, tensor: FileTensor, config: Mapping[str, Any]
) -> Iterator[tuple[str, FileTensor]]:
    """Each part has the name that it would have in the file. Names are without `blk.N.`."""
    stem, dot, kind = name.partition(".")
    net = _DeltaNet(config) if "linear_num_key_heads" in config else None
    parts = net.parts(stem, tensor) if net else {stem: tensor}
    if stem in _HALVES:
        if tensor.height % 2:
            raise _misfit(tensor, "two halves")
        halves = np.arange(tensor.height).reshape(2, -1)
        parts = dict(zip(_HALVES[stem], map(tensor.with_rows, halves), strict=True))
    for part, own in parts.items():
        if config["gguf_architecture"] in _WITH_PAIRED_ROWS and part in ("attn_q", "attn_k"):
            yield part + dot + kind, _unpaired(own, config["head_dim"])
        elif net and config["gguf_architecture"] in _WITH_TILED_HEADS:
            yield part + dot + kind, net.untiled(part, own)
        else:
            yield part + dot + kind, own


def _unpaired(tensor: FileTensor, head_size: int) -> FileTensor:
    """For RoPE, the converter pairs each row in the first half of a head with one in the second."""
    if not head_size or head_size % 2 or tensor.height % head_size:
        raise _misfit(tensor, f"heads of size {head_size}")
    pairs = np.arange(tensor.height).reshape(-1, head_size // 2, 2)
    return tensor.with_rows(pairs.swapaxes(1, 2).flatten())


class _DeltaNet:
    """The tensors of a gated delta net, in which several value heads share a key head."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._groups, self._heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        self._hidden, self._head_size = config["hidden_size"], config["linear_value_head_dim"]
        self._keys = self._groups * config["linear_key_head_dim"]
        self._values = self._heads * self._head_size

    def parts(self, stem: str, tensor: FileTensor) -> _Parts:
        if stem == "ssm_ba":
            return self._sections(
                tensor, self._groups, ssm_beta=[self._heads], ssm_alpha=[self._heads]
            )
        # Qwen3-Next's early files have `ssm_in`, in which each key head's rows are together.
        if groups := {"attn_qkv_gate": 1, "ssm_in": self._groups}.get(stem):
            mixed = [self._keys, self._keys, self._values]
            return self._sections(tensor, groups, attn_qkv=mixed, attn_gate=[self._values])
        return {stem: tensor}

    def untiled(self, stem: str, tensor: FileTensor) -> FileTensor:
        tiles = Tiles(self._heads // self._groups, self._head_size)
        if stem == "ssm_out":
            tensor.require_shape(self._hidden, self._values)
            return replace(tensor, column_tiles=tiles)
        if stem in ("ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"):
            first, tiles = 0, tiles._replace(head_size=1)
        elif stem in ("attn_gate", "attn_qkv", "ssm_conv1d"):
            first = 0 if stem == "attn_gate" else 2 * self._keys
        else:
            return tensor
        size = self._heads * tiles.head_size
        tensor.require_shape(first + size, *tensor.shape[1:2])
        return tensor.with_rows(np.concatenate([np.arange(first), first + tiles.places(size)]))

    def _sections(self, tensor: FileTensor, groups: int, **parts: list[int]) -> _Parts:
        """Each of the tensor's `groups` has its share of every section of every part."""
        sizes = [size for sections in parts.values() for size in sections]
        tensor.require_shape(sum(sizes), self._hidden)
        rows = np.arange(tensor.height).reshape(groups, -1)
        pieces = iter(np.split(rows, np.cumsum(sizes) // groups, 1))
        return {
            name: tensor.with_rows(np.concatenate([next(pieces).flatten() for _ in sections]))
            for name, sections in parts.items()
        }


def _misfit(tensor: FileTensor, meaning: str) -> PluginError:
    return PluginError(
        f"The GGUF file's {tensor.name} has the shape {tensor.shape}, which does not fit {meaning}."
    )

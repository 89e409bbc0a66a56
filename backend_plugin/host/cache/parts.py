"""The tensors, or parts, that make up one layer's cache, and how they lie in a page.

A page is the bytes that one layer has in one block. docs/kv-cache.md draws the layouts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import KVCacheSpec

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError


@dataclass(frozen=True)
class Part:
    """One tensor of a layer's cache. `shape` is what one block holds of it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # If set, the part's tensor has no dimension for the blocks: their rows follow each other.
    flat: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def in_blocks(self, tensor: Tensor) -> Tensor:
        """The part's tensor as [blocks, *shape]."""
        return tensor.view(-1, *self.shape) if self.flat else tensor


class DeclaresCacheParts:
    """A mixin for a layer that says itself which tensors it keeps in the cache.

    Its `kv_cache` is then always a tuple, even of one part. It has a tensor of
    [blocks, *part.shape] for each part, in the declared order. Each block of such a tensor is
    contiguous, but there may be a gap between one block and the next.
    """

    def cache_parts(self, spec: KVCacheSpec) -> tuple[Part, ...]:
        raise NotImplementedError


def allocate_part(device: Device, part: Part, blocks: int) -> Tensor:
    """A contiguous tensor with a storage of its own."""
    if device.capabilities.flat_cache:
        rows, *others = part.shape
        shape = (blocks * rows, *others) if part.flat else (blocks, *part.shape)
        return torch.zeros(shape, dtype=part.dtype, device=device.torch_device)
    return device.allocate_cache(blocks * part.nbytes).view(part.dtype).view(-1, *part.shape)


def view_parts(pages: Tensor, parts: Sequence[Part]) -> tuple[Tensor, ...]:
    """A view of each part within `pages`, whose first dimension is the blocks.

    The parts lie in order of the largest power of two that divides their size. Each then starts
    at a multiple of that power, and so of its element size, with no padding between them.
    """
    rows = pages.view(len(pages), -1).view(torch.int8)
    if (needed := sum(part.nbytes for part in parts)) > rows.shape[1]:
        raise PluginError(
            f"A layer's cache parts ({', '.join(part.name for part in parts)}) take {needed} bytes "
            f"of each block, but its KVCacheSpec asks for {rows.shape[1]}. Make the two agree."
        )
    views, offset = {}, 0
    for index, part in sorted(enumerate(parts), key=lambda item: -_alignment(item[1])):
        own = rows[:, offset : offset + part.nbytes]
        views[index] = own.view(part.dtype).unflatten(1, part.shape)
        offset += part.nbytes
    return tuple(views[index] for index in range(len(parts)))


def _alignment(part: Part) -> int:
    """The lowest set bit of its size."""
    return part.nbytes & -part.nbytes

"""A device and a dtype under test: it makes the tensors that a case hands to the ops."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from backend_plugin.core.device import Device
from backend_plugin.devices.reference.device import ReferenceDevice
from backend_plugin.devices.reference.ops import add_missing_ops

Cache = Tensor | tuple[Tensor, ...]

# What an earlier request left in a block: large enough to spoil any result that reads it.
_STALE = 3.0
# Where cache groups share one buffer, a layer's blocks are not adjacent.
_GAP_BYTES = 512


def random_tensor(*shape: int, dtype: torch.dtype, seed: int = 0, scale: float = 1.0) -> Tensor:
    """Made on the CPU, so that every device gets the same numbers."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Rig:
    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        add_missing_ops(device)
        self.device, self.dtype, self.ops = device, dtype, device.ops
        self._draws = 0

    def reference(self) -> "Rig":
        """The reference device, on the CPU. It draws the same random tensors in the same order."""
        oracle = ReferenceDevice(torch.device("cpu"))
        oracle.capabilities = replace(
            self.device.capabilities,
            shares_host_memory=False,
            separate_keys_and_values=False,
            separate_rotary_keys=False,
        )
        return Rig(oracle, self.dtype)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device.torch_device)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        self._draws += 1
        return self.place(random_tensor(*shape, dtype=self.dtype, seed=self._draws, scale=scale))

    def blocks(self, count: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """[count, *shape] of stale values, laid out in the device's cache memory as in serving."""
        size = math.prod(shape)
        adjacent = self.device.capabilities.separate_state_storage
        stride = size if adjacent else size + _GAP_BYTES // dtype.itemsize
        memory = self.device.allocate_cache(count * stride * dtype.itemsize).view(dtype)
        return memory.fill_(_STALE).view(count, stride)[:, :size].unflatten(1, shape)

    def cache(self, count: int, kv_heads: int, block_size: int, sizes: tuple[int, ...]) -> Cache:
        """`sizes` are those of a key and a value, or of a latent alone."""
        if self.device.capabilities.separate_keys_and_values and len(sizes) > 1:
            shapes = ((block_size, kv_heads, size) for size in sizes)
            return tuple(self.blocks(count, shape, self.dtype) for shape in shapes)
        return self.blocks(count, (kv_heads, block_size, sum(sizes)), self.dtype)

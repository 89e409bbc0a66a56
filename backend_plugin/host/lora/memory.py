"""Estimates the memory that adapters will take, which the KV cache must leave free."""

from torch import nn
from vllm.config import VllmConfig

from backend_plugin.core.device import Device
from backend_plugin.host.lora.targets import find_targets

# While an adapter is read, its file and its tensors are both in memory, usually in float32.
_READING_BYTES = 2 * 4


def adapter_bytes(config: VllmConfig, model: nn.Module, device: Device) -> int:
    """It assumes that every adapter has the highest rank, on every layer.

    On an accelerator the slots are allocated, and so measured, before the cache is sized, and the
    other copies are in CPU memory.
    """
    if config.lora_config is None or not device.capabilities.shares_host_memory:
        return 0
    targets = {target.layer: target for target in find_targets(model, config) if target.is_open}
    shapes = [target.table_shape(config) for target in targets.values()]
    elements = sum(
        shape.max_rank * (shape.inputs + outputs)
        for shape in shapes
        for outputs in shape.part_outputs
    )
    copies = config.lora_config.max_loras + config.lora_config.max_cpu_loras
    # Every rank reads the whole file, and then keeps its share.
    reading = _READING_BYTES * config.parallel_config.world_size
    return elements * (copies * config.model_config.dtype.itemsize + reading)

"""Loads a model from a GGUF file: first its floats through vLLM, and then its quantized layers."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn
from tqdm import tqdm
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.model_loader.weight_utils import enable_tqdm

from backend_plugin.core.device import Device
from backend_plugin.core.log import logger
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.host.gguf.checkpoint import GgufCheckpoint
from backend_plugin.host.gguf.plan import (
    Planned,
    plan_layers,
    refuse_extra_tensors,
    tensors_of_this_stage,
)
from backend_plugin.host.gguf.shares import Matrix
from backend_plugin.host.layers.linear import fused_bias, prepared_from, release
from backend_plugin.system.load_pages import return_freed_memory

# Unpacked codes take a byte each, and packing makes a few copies of them.
_UNPACKED_BYTES_PER_WEIGHT = 3


def gguf_loader(
    config: VllmConfig, model_config: ModelConfig, device: Device
) -> "GgufLoader | None":
    """None unless the model is a GGUF file. A config from the hub cannot set `model_weights`."""
    is_gguf = model_config.model_weights and hasattr(model_config.hf_config, "gguf_tensors")
    return GgufLoader(config, model_config, device) if is_gguf else None


class GgufLoader(BaseModelLoader):
    def __init__(self, config: VllmConfig, model_config: ModelConfig, device: Device) -> None:
        super().__init__(config.load_config)
        self._ops, self._dtype, hf_config = device.ops, model_config.dtype, model_config.hf_config
        self._checkpoint = GgufCheckpoint(
            Path(model_config.model_weights), hf_config.gguf_tensors, hf_config.to_dict()
        )
        # An accelerator has no kernel for a file's blocks, and would only dequantize them again.
        has_kernels = device.capabilities.integer_weights and device.capabilities.shares_host_memory
        # With --quantization, the user has asked for the file's values to be rounded again.
        self._keeps_blocks = has_kernels and not model_config.quantization
        # vLLM reads the floats of a head with its own dtype, and an EAGLE head may copy them.
        speculation = config.speculative_config
        has_eagle = speculation is not None and speculation.method.startswith("eagle")
        self._with_tables = model_config.head_dtype == model_config.dtype and not has_eagle
        self._planned: list[Planned] = []

    def download_model(self, model_config: ModelConfig) -> None:
        """The file is always a local one."""

    def take_over_layers(self, model: nn.Module) -> None:
        """Drop the parameters of the layers that `pack_layers` will read from the file."""
        refuse_extra_tensors(model, self._checkpoint)
        if self._keeps_blocks:
            self._planned = plan_layers(model, self._checkpoint, self._with_tables)
        for layer in (layer for planned in self._planned for layer in planned.layers):
            for name, parameter in layer.named_parameters(recurse=False):
                if name in ("weight", "w13_weight", "w2_weight"):
                    release(parameter)

    @property
    def packed_bytes(self) -> int:
        return sum(x.packed_bytes * each.copies for each in self._planned for x in each.matrices)

    @property
    def scratch_bytes(self) -> int:
        return max((x.weights for x in self._matrices()), default=0) * _UNPACKED_BYTES_PER_WEIGHT

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        cast(Any, model).load_weights(self._floats(model))

    def pack_layers(self) -> None:
        """Call this after `load_weights`, because a bias is packed with its weight."""
        matrices = [matrix for matrix in self._matrices() if not matrix.exact_type]
        if rounded := Counter(share.tensor.place.type for x in matrices for share in x.shares):
            counts = ", ".join(f"{count} of type {kind}" for kind, count in rounded.items())
            logger.info("These tensors of the GGUF file are rounded to 8 bits: %s.", counts)
        is_shown = bool(self._planned) and enable_tqdm(self.load_config.use_tqdm_on_load)
        for planned in tqdm(self._planned, "Packing quantized layers", disable=not is_shown):
            self._pack(planned)
            return_freed_memory()

    def _matrices(self) -> Iterator[Matrix]:
        return (matrix for planned in self._planned for matrix in planned.matrices)

    def _pack(self, planned: Planned) -> None:
        first = planned.layers[0]
        if isinstance(first, RoutedExperts):
            up, down = (self._each_expert(matrix, planned.copies) for matrix in planned.matrices)
            first.quant_method.use_quantized(first, up, down)
            return
        weights = [matrix.read(self._dtype, self._ops) for matrix in planned.matrices]
        bias = fused_bias(first) if isinstance(first, LinearBase) else None
        method = prepared_from(weights, bias, self._ops, planned.matrices[0].input_order)
        for layer in planned.layers:
            layer.quant_method = method

    def _each_expert(self, matrix: Matrix, count: int) -> Iterator[QuantizedWeight]:
        return (matrix.of_expert(expert).read(self._dtype, self._ops) for expert in range(count))

    def _floats(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        taken = {share.tensor.name for matrix in self._matrices() for share in matrix.shares}
        for name, tensor in tensors_of_this_stage(model, self._checkpoint).items():
            if tensor.name not in taken:
                yield from self._checkpoint.floats(name)

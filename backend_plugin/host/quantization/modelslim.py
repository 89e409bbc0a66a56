"""Our config for the 8-bit checkpoints of ModelSlim, Huawei's quantizer for Ascend."""

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.host.quantization.base import as_object
from backend_plugin.host.quantization.fields import (
    MODELSLIM_FILE,
    MODELSLIM_NAME,
    ROUND_INSTEAD,
    refuse_problems,
    shown,
)
from backend_plugin.host.quantization.float_checkpoints import WithOneFormat
from backend_plugin.host.quantization.formats import CompressedTensors
from backend_plugin.host.quantization.layer_names import LayerNames

_KINDS = ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16")
# These serve a fixed scale for a layer's inputs. We scale each token instead, which is finer.
_FOR_STATIC_INPUTS = ("deq_scale", "input_offset", "input_scale", "quant_bias")


class ModelSlimConfig(WithOneFormat, QuantizationConfig):
    """The description gives each tensor's kind, by its name. Its other keys have no dot."""

    _tensors: set[str]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        kinds = {name: x for name, x in as_object(config, MODELSLIM_FILE).items() if "." in name}
        if not kinds:
            raise PluginError(f"The checkpoint's {MODELSLIM_FILE} describes no tensor.")
        examples = {shown(kind): name for name, kind in kinds.items() if kind not in _KINDS}
        problems = [f"{kind} tensors, such as {shown(name)}" for kind, name in examples.items()]
        problems += [
            f"{name} set to {shown(config[name])}"
            for name in ("fa_quant_type", "indexer_quant_type", "kv_cache_type")
            if config.get(name)
        ]
        refuse_problems("ModelSlim", problems)
        own, rounds_inputs = cls(), "W8A16" not in kinds.values()
        own.names, own._tensors = LayerNames(kinds), set(kinds)
        own.format = CompressedTensors(8, 0, False, False, False, rounds_inputs=rounds_inputs)
        return own

    def get_name(self) -> Any:
        return MODELSLIM_NAME

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return [MODELSLIM_FILE]

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """The description has already named the tensors."""

    def is_excepted(self, prefix: str) -> bool:
        return True

    def translate(
        self, weights: Iterable[tuple[str, Tensor]], parameters: Collection[str]
    ) -> Iterator[tuple[str, Tensor]]:
        """Leaves each quantized layer with a `weight` and a `weight_scale`."""
        held: dict[str, dict[str, Tensor]] = {}
        own_names = {_last_two(name) for name in parameters}
        for name, tensor in weights:
            layer, _, kind = name.rpartition(".")
            if (
                layer.endswith(".module")
                and f"{layer.removesuffix('.module')}.{kind}" in self._tensors
            ):
                continue  # older releases of the tool store a smoothed norm twice
            # Smoothing gives a bias to norms that have none.
            is_added = (
                kind == "bias" and "norm" in _last_two(name) and _last_two(name) not in own_names
            )
            if kind == "weight_offset" or is_added:
                if tensor.any():
                    raise UnsupportedError(
                        f"a ModelSlim checkpoint whose {name} is not zero",
                        f"Quantize and smooth it symmetrically. {ROUND_INSTEAD}",
                    )
            elif kind not in _FOR_STATIC_INPUTS:
                yield name, tensor
            elif kind.endswith("_scale") and f"{layer}.weight_scale" not in self._tensors:
                held.setdefault(layer, {})[kind] = tensor
                if len(held[layer]) == 2:
                    yield f"{layer}.weight_scale", _weight_scale(**held.pop(layer))


def _last_two(name: str) -> str:
    """The end of a tensor's name, which vLLM's models keep when they rename a layer's parents."""
    return ".".join(name.split(".")[-2:])


def _weight_scale(deq_scale: Tensor, input_scale: Tensor) -> Tensor:
    if deq_scale.dtype == torch.int64:  # in a float16 model, it holds the bits of a float32
        deq_scale = deq_scale.int().view(torch.float32)
    return (deq_scale.float() / input_scale.float()).reshape(-1, 1)


@cache
def register_modelslim() -> None:
    register_quantization_config(MODELSLIM_NAME)(ModelSlimConfig)

"""Our config for compressed-tensors checkpoints."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from torch import nn
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata

from backend_plugin.core.errors import PluginError
from backend_plugin.host.quantization.base import OnOurKernels, as_object
from backend_plugin.host.quantization.compressed_fields import read_compressed, reorders
from backend_plugin.host.quantization.fields import layer_matcher
from backend_plugin.host.quantization.float_formats import Float8, Mxfp4, Nvfp4
from backend_plugin.host.quantization.formats import CompressedTensors, Format
from backend_plugin.host.quantization.layer_names import LayerNames


class CompressedConfig(OnOurKernels, CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        fields = read_compressed(as_object(config, "quantization_config"))
        reordered, with_integer_inputs = [], []
        for group in fields["config_groups"].values():
            if reorders(group["weights"].get("actorder")):
                # vLLM and newer releases of the library refuse it, so they are not told.
                del group["weights"]["actorder"]
                reordered += group["targets"]
            inputs = group.get("input_activations")
            if inputs is not None and inputs.get("type", "int") == "int":
                with_integer_inputs += group["targets"]
            # vLLM asserts that some formats quantize their activations. We choose that ourselves.
            group["input_activations"] = {"strategy": "token", "dynamic": True}
        try:
            own = super().from_config(fields)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise PluginError(
                f"The compressed-tensors library rejects this checkpoint's config_groups: {error}"
            ) from error
        for target in reordered:
            own.target_scheme_map[target]["reorders"] = True
        for target in with_integer_inputs:
            own.target_scheme_map[target]["rounds_inputs"] = True
        own.names = LayerNames()
        return own

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.names = LayerNames(get_safetensors_params_metadata(model_name, revision=revision))
        super().maybe_update_config(model_name, hf_config, revision)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.names.rename(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    def format_of(self, layer: nn.Module, prefix: str) -> Format | None:
        return self._format(self.get_scheme_dict(layer, prefix))

    def projection_formats(self, prefix: str) -> Callable[[str], Format | None]:
        ignored, targeted = _target_finder(self.ignore), _target_finder(self.target_scheme_map)

        def format_of(name: str) -> Format | None:
            names = (name, self.names.in_checkpoint(name), prefix)
            # The library saw each projection as a Linear. vLLM has had two names for the layer.
            target = targeted(*names, "Linear", "RoutedExperts", "FusedMoE")
            return None if ignored(*names) else self._format(self.target_scheme_map.get(target))

        return format_of

    def _format(self, scheme: dict[str, Any] | None) -> Format | None:
        if not scheme:
            return None
        weights = scheme["weights"]
        if weights.type == "float":
            return _float_format(weights)
        return CompressedTensors(
            weights.num_bits,
            weights.group_size if weights.strategy == "group" else 0,
            scheme["format"] == "pack-quantized",
            not weights.symmetric,
            weights.strategy == "tensor",
            reorders=scheme.get("reorders", False) and weights.strategy == "group",
            rounds_inputs=scheme.get("rounds_inputs", False),
        )


def _float_format(weights: Any) -> Format:
    if weights.num_bits == 4:
        return Nvfp4() if weights.strategy == "tensor_group" else Mxfp4()
    if weights.strategy == "block":
        outputs, inputs = weights.block_structure
        return Float8(inputs, outputs)
    group_size = weights.group_size if weights.strategy == "group" else 0
    return Float8(group_size, block_outputs=int(weights.strategy != "tensor"))


def _target_finder(targets: Collection[str]) -> Callable[..., str | None]:
    """A function from a layer's names to the first target that one of them matches.

    vLLM's own search would take minutes for thousands of experts and a list that names them all.
    """
    exact = set(targets)
    patterns = {x: layer_matcher(x.removeprefix("re:")) for x in targets if x.startswith("re:")}

    @cache
    def target_of(name: str) -> str | None:
        matching = (target for target, pattern in patterns.items() if pattern.match(name))
        return name if name in exact else next(matching, None)

    return lambda *names: next(filter(None, map(target_of, names)), None)


@cache
def register_compressed_tensors() -> None:
    register_quantization_config("compressed-tensors")(CompressedConfig)

"""Finds the one format in which a checkpoint stores all the experts of a layer."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from vllm.model_executor.layers.fused_moe import RoutedExperts

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.host.quantization.experts import ExpertFormats
from backend_plugin.host.quantization.fields import ROUND_INSTEAD
from backend_plugin.host.quantization.formats import Format, Gptq
from backend_plugin.host.quantization.layer_names import LayerNames

_ONE_PROJECTION = re.compile(r"\.\d+\.\w+")
# vLLM's Transformers backend takes either name, whatever the layer declares.
_DOWN_NAMES = ("down_proj", "w2")


def formats_of_experts(
    layer: RoutedExperts, prefix: str, names: LayerNames, format_of: Callable[[str], Format | None]
) -> ExpertFormats | None:
    """`format_of` applies the config's rules to the name of one projection of one expert."""
    stored = names.experts_in(prefix)
    quantized = [name for name in stored if not names.holds_floats(name)]
    # The tools quantize only linear layers. They leave experts that transformers keeps in one
    # tensor as floats, and their configs do not say so.
    if not quantized and (stored or names.has_no_quantized_experts):
        return None
    if odd := [x for x in quantized if not _ONE_PROJECTION.fullmatch(x.removeprefix(prefix))]:
        raise UnsupportedError(
            f"quantized experts that are stored as {names.in_checkpoint(odd[0])}",
            f"Each projection of each expert must have tensors of its own. {ROUND_INSTEAD}",
        )
    up: dict[str, Format | None] = {}
    down: dict[str, Format | None] = {}
    for name in stored or _usual_names(layer, prefix):
        is_down = name.rpartition(".")[2] in (*_DOWN_NAMES, layer.ckpt_down_proj_name)
        found = None if names.holds_floats(name) else format_of(name)
        (down if is_down else up)[names.in_checkpoint(name)] = found
    if not any(up.values()) and not any(down.values()):
        if quantized:
            raise PluginError(
                f"{names.in_checkpoint(quantized[0])} is quantized, but the checkpoint's "
                "quantization_config leaves it in floats. Correct the config."
            )
        return None
    if floats := [name for name, found in (up | down).items() if found is None]:
        raise UnsupportedError(
            f"quantized experts beside {floats[0]}, which is in floats",
            f"All the experts of a layer must be quantized, or none. {ROUND_INSTEAD}",
        )
    if layer.moe_config.has_bias:
        raise UnsupportedError(f"quantized experts with biases ({prefix})", ROUND_INSTEAD)
    # If a projection is missing altogether, accounting reports that once the rest has loaded.
    return ExpertFormats(_shared_format(up or down), _shared_format(down or up))


def _usual_names(layer: RoutedExperts, prefix: str) -> list[str]:
    """Without safetensors files, the checkpoint's names are not known before it loads."""
    kinds = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
    experts = range(layer.moe_config.num_experts)
    return [f"{prefix}.{expert}.{kind}" for expert in experts for kind in kinds if kind]


def _shared_format(formats: Mapping[str, Format | None]) -> Format:
    (first_name, first), *others = ((name, found) for name, found in formats.items() if found)
    for name, other in others:
        if isinstance(first, Gptq) and isinstance(other, Gptq):
            # Symmetric weights fit a format with zero points.
            symmetric = first.symmetric and other.symmetric
            first, other = replace(first, symmetric=symmetric), replace(other, symmetric=symmetric)
        if other != first:
            raise UnsupportedError(
                f"rules that store {first_name} and {name} in different ways",
                f"Only the down projections of a layer may differ from the others. {ROUND_INSTEAD}",
            )
    return first

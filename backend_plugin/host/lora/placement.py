"""Finds the layer that each of an adapter's modules belongs to, and cuts out this rank's share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.utils import parse_fine_tuned_lora_name

from backend_plugin.core.errors import PluginError
from backend_plugin.core.low_rank import Factors
from backend_plugin.host.lora.layer_parts import own_inputs
from backend_plugin.host.lora.layers import can_take_adapters
from backend_plugin.host.lora.targets import Target, find_targets, language_model_of, names_target
from backend_plugin.host.lora.version import AdapterError
from backend_plugin.host.parallel.process_groups import gather

_OWNER_MULTIPLIES = "the layer that owns it uses its weight directly"


class _Place(NamedTuple):
    target: Target
    name: str  # of one of the target's parts, or of the whole layer
    obstacle: str | None


class Placement:
    """Build it before the layers take adapters. Every rank must do so at the same time."""

    def __init__(self, model: nn.Module, config: VllmConfig) -> None:
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._renames = mapper.get_rename_mapper() if mapper else None
        language = language_model_of(model, config.model_config)
        self._language_path = next(path for path, one in model.named_modules() if one is language)
        self._places: dict[str, _Place] = {}
        # Each layer that takes adapters, under the first of its paths.
        self.targets: dict[nn.Module, Target] = {}
        for target in find_targets(model, config):
            is_usable = can_take_adapters(target.layer)
            if is_usable and target.is_open:
                self.targets.setdefault(target.layer, target)
            owner, dot, _ = target.path.rpartition(".")
            for name, obstacle in target.obstacles.items():
                place = _Place(target, name, obstacle if is_usable else _OWNER_MULTIPLIES)
                self._places[owner + dot + name] = place
        self._require_layers_for(config.lora_config.target_modules or ())

    def place(self, modules: Mapping[str, Factors]) -> tuple[dict[str, LoRALayerWeights], set[str]]:
        """Returns each layer's factors by its path, and the modules that this stage lacks."""
        layers: dict[str, list[Factors | None]] = {}
        absent = set()
        for module, factors in modules.items():
            if (place := self._find(module)) is None:
                absent.add(module)
                continue
            if place.obstacle:
                raise AdapterError(f"{module} cannot take an adapter, because {place.obstacle}.")
            target = self.targets[place.target.layer]
            parts = layers.setdefault(target.path, [None] * len(target.parts))
            for index, share in _shares(module, factors, place).items():
                if parts[index] is not None:
                    raise AdapterError(f"{module} is not its only module for {target.path}.")
                parts[index] = share
        return {path: _as_weights(path, parts) for path, parts in layers.items()}, absent

    def _find(self, module: str) -> _Place | None:
        renamed, _ = parse_fine_tuned_lora_name(f"{module}.lora_A.weight", self._renames)
        # It may have been trained on the text model alone, or for embeddings on the bare decoder.
        names = (renamed, f"{self._language_path}.{module}", f"model.{module}")
        return next((self._places[name] for name in names if name in self._places), None)

    def _require_layers_for(self, wanted: Sequence[str]) -> None:
        places = [place for place in self._places.values() if not place.obstacle]
        unmatched = {
            name
            for name in wanted
            if not any(names_target(name, place.target.path, place.name) for place in places)
        }
        if unmatched := set.intersection(*gather(unmatched, get_pp_group())):
            raise PluginError(
                f"--lora-target-modules names {', '.join(sorted(unmatched))}, but no linear layer "
                "of that name can take an adapter. Leave it out."
            )


def _shares(module: str, factors: Factors, place: _Place) -> dict[int, Factors]:
    """By the index of the part."""
    layer, parts = place.target.layer, place.target.parts
    starts = {index: 0 for index, part in enumerate(parts) if part.name == place.name}
    if starts:
        outputs = parts[min(starts)].outputs
    else:  # the adapter was trained on a model in which this layer is fused too
        starts = {index: sum(part.outputs for part in parts[:index]) for index in range(len(parts))}
        outputs = sum(part.outputs for part in parts)
    if (found := [len(factors.b), factors.a.shape[1]]) != [outputs, layer.input_size]:
        raise AdapterError(
            f"{module} has factors for a matrix of the shape {found}, but the model's has "
            f"{[outputs, layer.input_size]}. Check that it was trained on this model."
        )
    # These are copies, so that the other ranks' shares are freed.
    inputs = own_inputs(layer)
    a = factors.a[:, inputs.start : inputs.stop].clone()
    shares = {}
    for index, start in starts.items():
        rows = [factors.b[start + own.start : start + own.stop] for own in parts[index].own_outputs]
        shares[index] = Factors(a, torch.cat(rows))
    return shares


def _as_weights(path: str, parts: Sequence[Factors | None]) -> LoRALayerWeights:
    """As for vLLM's own fused layers, `lora_a` and `lora_b` are lists with an entry per part."""
    rank = max(len(part.a) for part in parts if part)
    a, b = ([part[side] if part else None for part in parts] for side in range(2))
    return LoRALayerWeights(path, rank, rank, a, b)

"""Finds the linear layers of a model that can take adapters, and says why the others cannot."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.model_executor.utils import get_packed_modules_mapping

from backend_plugin.core.low_rank import LowRankShape
from backend_plugin.host.lora.layer_parts import Part, is_sharded_plainly, own_inputs, parts_of

# vLLM reorders the rows of these models' queries and keys as it loads them.
_REORDERING_MODELS = ("K2Horizon", "Llama4")
_IN_A_BLOCK = re.compile(r"\.\d+\.")
# Neither is computed on the tokens of a forward pass, which are what has slots.
_OUTSIDE = "it is outside the language model, as an image encoder is"
_IN_THE_HEAD = "it is outside the blocks of the pooling model, as a classifier is"


@dataclass(frozen=True)
class Target:
    """A linear layer under one of its paths. An MoE block lists some layers under two."""

    path: str
    layer: LinearBase
    parts: Sequence[Part]
    # For each name by which an adapter may reach the layer: why that is refused, or None.
    obstacles: dict[str, str | None]

    @property
    def is_open(self) -> bool:
        return None in self.obstacles.values()

    def table_shape(self, config: VllmConfig) -> LowRankShape:
        return LowRankShape(
            config.lora_config.max_loras,
            config.lora_config.max_lora_rank,
            len(own_inputs(self.layer)),
            tuple(sum(map(len, part.own_outputs)) for part in self.parts),
            config.model_config.dtype,
        )


def language_model_of(model: nn.Module, config: ModelConfig) -> nn.Module:
    if not config.is_multimodal_model:
        return model
    return cast(SupportsMultiModal, model).get_language_model()


def find_targets(model: nn.Module, config: VllmConfig) -> Iterator[Target]:
    """This needs no weights, so `doctor` can use it too."""
    language = language_model_of(model, config.model_config)
    outside = dict.fromkeys(set(model.modules()) - set(language.modules()), _OUTSIDE)
    if config.model_config.runner_type == "pooling":
        heads = [one for path, one in model.named_modules() if not _IN_A_BLOCK.search(path)]
        outside |= dict.fromkeys([*heads, *model.get_submodule("pooler").modules()], _IN_THE_HEAD)
    fused = get_packed_modules_mapping(language) | get_packed_modules_mapping(model)
    for path, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, LinearBase):
            continue
        owner, _, name = path.rpartition(".")
        if name == "qkv_proj" and _uses_keys_as_values(model.get_submodule(owner), config):
            parts = parts_of(layer, name, {name: ["q_proj", "k_proj", "k_proj"]})
        else:
            parts = parts_of(layer, name, fused)
        obstacles = {
            own: outside.get(layer) or _obstacle(layer, path, own, config)
            for own in (name, *(part.name for part in parts))
        }
        yield Target(path, layer, parts, obstacles)


def names_target(wanted: str, path: str, name: str) -> bool:
    """Whether an entry of --lora-target-modules selects the matrix `name` in the layer `path`."""
    owner, _, whole = path.rpartition(".")
    return wanted in (name, whole, path, f"{owner}.{name}")


def _obstacle(layer: LinearBase, path: str, name: str, config: VllmConfig) -> str | None:
    wanted = config.lora_config.target_modules
    if wanted is not None and not any(names_target(one, path, name) for one in wanted):
        return "--lora-target-modules leaves it out"
    architecture = config.model_config.architecture
    if architecture.startswith(_REORDERING_MODELS) and name in ("q_proj", "k_proj", "qkv_proj"):
        return f"vLLM reorders its rows as it loads {architecture}"
    if not is_sharded_plainly(layer):
        return "the model shards it in a way of its own, so it needs --tensor-parallel-size 1"
    return None


def _uses_keys_as_values(attention: nn.Module, config: VllmConfig) -> bool:
    """Gemma 4's layers of full attention may have no `v_proj`, and vLLM loads `k_proj` twice."""
    text_config = config.model_config.hf_text_config
    return getattr(text_config, "attention_k_eq_v", False) and not attention.is_sliding

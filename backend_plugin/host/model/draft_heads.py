"""What a draft head takes from its target: embedding, output layer and hidden states.

The head runs on the last pipeline stage. The embedding and some of the hidden states may belong to
earlier stages, and are then sent to it.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from vllm.distributed import GroupCoordinator, get_pp_group, get_tp_group
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import supports_any_eagle, supports_eagle3

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.host.parallel.process_groups import as_whole_model

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class _ShardedEmbedding(nn.Module):
    """The target's embedding stays sharded, even in a head that is whole on every rank."""

    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.table, self._group = table, get_tp_group()

    def forward(self, token_ids: Tensor) -> Tensor:
        with as_whole_model(self._group):
            return self.table(token_ids)


def share_embedding(head: Any | None, target: Any) -> None:
    """Gives the head the target's embedding, unless its checkpoint has one.

    Every pipeline stage must call this. Only the last has a head to pass.
    """
    stages, table = get_pp_group(), _input_embedding(target)
    wanted = head is not None and not _has_own_embedding(head)
    if stages.broadcast_object(wanted and table is None, stages.world_size - 1):
        table = _copy_to_last_stage(table, stages)
    if head is None or not wanted:
        return
    own = _input_embedding(head)
    if own is not None and own.embedding_dim != table.embedding_dim:
        raise PluginError(
            f"The draft head has no embed_tokens of its own, and needs one of width "
            f"{own.embedding_dim}, but the target's has {table.embedding_dim}. Use a head that was "
            "trained for this target."
        )
    head.model.embed_tokens = _ShardedEmbedding(table) if get_tp_group().world_size > 1 else table


def share_output_layer(head: Any, target: Any, unfilled_layers: Collection[Any]) -> bool:
    """Gives the head the target's output layer, unless it has one. Returns whether it did."""
    if _has_own_output_layer(head, unfilled_layers) or _has_reduced_vocabulary(head):
        return False
    # A model with tied embeddings may score tokens with its embedding, and have no such layer.
    outputs = (x for x in target.modules() if isinstance(x, ParallelLMHead))
    head.lm_head = output = next(outputs, None) or _input_embedding(target)
    for module in head.model.modules():
        if isinstance(getattr(module, "shared_head", None), nn.Module):
            module.shared_head.head = output
    return True


def optional_parameters(head: Any) -> list[Tensor]:
    """Returns the parameters that the head's checkpoint may leave out.

    A head with the full vocabulary needs no offsets from its token ids to the target's, because
    they start as zeros.
    """
    if _has_reduced_vocabulary(head):
        return []
    return [x for name, x in head.named_parameters() if name == "draft_id_to_target_id"]


def head_context_length(head: Any) -> int:
    """The positions that the head's rotary tables cover, or 0 if it has none.

    vLLM extends the tables to the target's context where it can, but leaves the head's
    `max_model_len` as its checkpoint gave it.
    """
    rotary = [module for module in head.modules() if isinstance(module, RotaryEmbeddingBase)]
    return min((len(module.cos_sin_cache) for module in rotary), default=0)


def expose_auxiliary_states(target: Any, layer_count: int, head_config: Any) -> None:
    """Have the target return the hidden states of the layers that an EAGLE3 head was trained on."""
    nested = getattr(head_config, "eagle_config", None) or {}
    if not nested.get("use_aux_hidden_state", True):
        return
    name = type(target).__name__
    if not supports_eagle3(target):
        raise UnsupportedError(
            f"eagle3 for {name}, which does not expose its hidden states",
            "Use draft_model or ngram.",
        )
    if get_pp_group().world_size > 1 and not any(
        getattr(part, "supports_aux_hidden_states_over_pp", False) for part in target.modules()
    ):
        raise UnsupportedError(
            f"eagle3 for {name} under pipeline parallelism, as its stages pass no hidden states on",
            "Use --tensor-parallel-size, or another method.",
        )
    layers = tapped_layers(head_config, layer_count)
    target.set_aux_hidden_state_layers(
        layers or tuple(target.get_eagle3_default_aux_hidden_state_layers())
    )


def tapped_layers(head_config: Any, layer_count: int) -> tuple[int, ...]:
    """Returns the target's layers whose inputs the head reads.

    The id `layer_count` stands for the output of the last layer.
    """
    nested = getattr(head_config, "eagle_config", None) or {}
    candidates = {
        _LAYER_IDS: getattr(head_config, _LAYER_IDS, None),
        "target_layer_ids": getattr(head_config, "target_layer_ids", None),
        f"eagle_config.{_LAYER_IDS}": nested.get(_LAYER_IDS),
        "eagle_config.layer_ids": nested.get("layer_ids"),
    }
    field, ids = next(((field, ids) for field, ids in candidates.items() if ids), ("", []))
    if isinstance(ids, list | tuple) and all(type(index) is int for index in ids):
        # In `eagle_config`, Model Optimizer and SpecForge write i for the output of layer i, and
        # their lists start with 1. Other trainers write i for its input. Like SGLang, we tell the
        # two apart by the first id.
        names_outputs = field == "target_layer_ids" or (
            field == f"eagle_config.{_LAYER_IDS}" and ids[0] == 1 and max(ids) < layer_count
        )
        layers = tuple(index + names_outputs for index in ids)
        if all(0 <= index <= layer_count for index in layers):
            return layers
    raise PluginError(
        f"The draft head's {field} is {ids}, but the target has {layer_count} layers. Use a head "
        "that was trained for this target."
    )


def _input_embedding(model: Any) -> Any:
    """Returns the token embedding, or None if this pipeline stage lacks it.

    Its name differs between models, but every model builds it before any other embedding.
    """
    language = model.get_language_model() if hasattr(model, "get_language_model") else model
    tables = (x for x in language.modules() if isinstance(x, VocabParallelEmbedding))
    return next((table for table in tables if not isinstance(table, ParallelLMHead)), None)


def _has_own_embedding(head: Any) -> bool:
    if supports_any_eagle(head):
        return head.has_own_embed_tokens
    return getattr(head, "has_own_embed_tokens", False)  # Few MTP classes declare it.


def _has_own_output_layer(head: Any, unfilled_layers: Collection[Any]) -> bool:
    if supports_any_eagle(head):
        return head.has_own_lm_head
    # Several MTP modules may each have an output layer. A single module's copies the target's.
    outputs = [module for module in head.modules() if isinstance(module, ParallelLMHead)]
    each_has_one = len(outputs) > 1 and not all(x in unfilled_layers for x in outputs)
    return getattr(head, "has_own_lm_head", each_has_one and not hasattr(head, "lm_head"))


def _has_reduced_vocabulary(head: Any) -> bool:
    if not supports_any_eagle(head):
        return False
    size = getattr(head.config, "draft_vocab_size", None)  # a field of the head's config.json
    return size is not None and size < head.config.vocab_size


def _copy_to_last_stage(table: VocabParallelEmbedding | None, stages: GroupCoordinator) -> Any:
    if stages.is_first_rank:
        if table is None:
            raise UnsupportedError(
                "a draft head without an embedding, for a target whose own cannot be found",
                "Use a head that has embed_tokens.",
            )
        parts = {"weight": table.weight.data, "rows": table.num_embeddings}
        stages.send_tensor_dict(parts, stages.world_size - 1)
    elif stages.is_last_rank:
        parts = stages.recv_tensor_dict(0)
        table = VocabParallelEmbedding(parts["rows"], parts["weight"].shape[1])
        table.weight = nn.Parameter(parts["weight"], requires_grad=False)
    return table

"""What a draft head takes from its target: embedding, output layer and hidden states.

The head is on the last pipeline stage, and the first two of those may be on others.
"""

from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.model_executor.models.utils import PPMissingLayer

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.process_groups import as_whole_model


class _ShardedEmbedding(nn.Module):
    """The target's embedding stays sharded, even in a head that is whole on every rank."""

    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.table, self._group = table, get_tp_group()

    def forward(self, token_ids: Tensor) -> Tensor:
        with as_whole_model(self._group):
            return self.table(token_ids)


def share_embedding(head: Any | None, target: Any) -> None:
    """Unless the head's checkpoint has its own. Every stage calls this, the last with the head."""
    stages = get_pp_group()
    table: Any = getattr(_language_model(target).model, "embed_tokens", None)
    wanted = head is not None and not getattr(head, "has_own_embed_tokens", False)
    last = stages.world_size - 1
    if stages.broadcast_object(wanted and isinstance(table, PPMissingLayer), last):
        table = _copy_to_last_stage(table, stages)
    if head is not None and wanted:
        sharded = get_tp_group().world_size > 1
        head.model.embed_tokens = _ShardedEmbedding(table) if sharded else table


def share_output_layer(head: Any, target: Any) -> bool:
    """Unless the head's checkpoint has its own. Returns whether it is shared."""
    several_modules = getattr(head.model, "num_mtp_layers", 1) > 1
    if getattr(head, "has_own_lm_head", several_modules and not hasattr(head, "lm_head")):
        return False
    language = _language_model(target)
    head.lm_head = output = language.lm_head if hasattr(language, "lm_head") else target.lm_head
    for module in head.model.modules():
        if isinstance(getattr(module, "shared_head", None), nn.Module):
            module.shared_head.head = output
    return True


def expose_auxiliary_states(target: Any, head_config: Any) -> None:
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
    layers = (
        getattr(head_config, "eagle_aux_hidden_state_layer_ids", None)
        or nested.get("eagle_aux_hidden_state_layer_ids")
        or nested.get("layer_ids")
        or target.get_eagle3_default_aux_hidden_state_layers()
    )
    target.set_aux_hidden_state_layers(tuple(layers))


def _language_model(target: Any) -> Any:
    return target.get_language_model() if hasattr(target, "get_language_model") else target


def _copy_to_last_stage(table: Any, stages: Any) -> Any:
    if stages.is_first_rank:
        parts = {"weight": table.weight.data, "rows": table.num_embeddings}
        stages.send_tensor_dict(parts, stages.world_size - 1)
    elif stages.is_last_rank:
        parts = stages.recv_tensor_dict(0)
        table = VocabParallelEmbedding(parts["rows"], parts["weight"].shape[1])
        table.weight = nn.Parameter(parts["weight"], requires_grad=False)
    return table

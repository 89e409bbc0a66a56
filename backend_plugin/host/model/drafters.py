"""Loads the network that `--speculative-config` names, with vLLM's model classes."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, get_world_group
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.plan import StepPlan
from backend_plugin.core.sampling import Draw
from backend_plugin.host.cache.kv_cache import KVCache
from backend_plugin.host.cache.layers import DRAFT_PREFIX, cache_layers
from backend_plugin.host.cache.planner import mark_draft_layers
from backend_plugin.host.current import current_device
from backend_plugin.host.model.calls import ModelCalls
from backend_plugin.host.model.draft_heads import (
    expose_auxiliary_states,
    head_context_length,
    optional_parameters,
    share_embedding,
    share_output_layer,
)
from backend_plugin.host.model.loading import load_draft_head, load_model
from backend_plugin.host.parallel.pipeline import Stage
from backend_plugin.host.parallel.process_groups import (
    as_whole_model,
    lone_group,
    start_lone_groups,
)
from backend_plugin.host.quantization.registry import admit_quantization


def load_drafter(config: VllmConfig, target: Any, device: Device, stage: Stage) -> "Drafter | None":
    """Returns the drafter on the last pipeline stage, and None elsewhere or if none is needed.

    Every stage must call this before the target's weights are packed, as a head may share them.
    """
    speculation = config.speculative_config
    if speculation is None or speculation.method == "ngram":
        return None
    if speculation.method == "eagle3":
        layers = config.model_config.get_total_num_hidden_layers()
        expose_auxiliary_states(target, layers, speculation.draft_model_config.hf_config)
    start_lone_groups()
    get_world_group().barrier()  # free memory is known once every rank has read its weights
    drafter = Drafter(config, target, device) if stage.is_last else None
    if speculation.method != "draft_model":
        share_embedding(drafter.model if drafter else None, target)
        if drafter:
            drafter.account.settle(drafter.model, optional_parameters(drafter.model))
    return drafter


class Drafter:
    """A `DraftNetwork` around one of vLLM's model classes.

    Its layers must exist before vLLM lays out the KV cache, so `cache` is set later. It is sharded
    like the target, or whole on every rank if `draft_tensor_parallel_size` is 1.
    """

    cache: KVCache

    def __init__(self, config: VllmConfig, target: Any, device: Device) -> None:
        speculation = config.speculative_config
        self._method, self._upload = speculation.method, device.ops.upload
        self.model_config = speculation.draft_model_config
        self.is_head = self._method != "draft_model"
        ranks = get_tp_group()
        sharded = speculation.draft_parallel_config.tensor_parallel_size > 1
        self._group = ranks if sharded else lone_group()

        if self.model_config.quantization:
            admit_quantization(self.model_config.quantization, device)
        target_layers, own = set(cache_layers(config)), _config_for(config, self._group.world_size)
        if self.is_head:
            _restore_module_layer_types(config.model_config, self.model_config)
        with set_current_vllm_config(own), as_whole_model(self._group), _without_layer_partition():
            if self.is_head:
                self.model, self.account = load_draft_head(own, self.model_config, device, ranks)
            else:
                self.model = load_model(own, self.model_config, device, ranks, DRAFT_PREFIX)
        self.max_length = self.model_config.max_model_len
        if self.is_head and speculation.max_model_len is None:
            reach = min(head_context_length(self.model), config.model_config.max_model_len)
            self.max_length = max(self.max_length, reach)
        self.calls = ModelCalls(self.model, config, device)
        shares_output = self.is_head and share_output_layer(
            self.model, target, [unfilled.layer for unfilled in self.account.unfilled]
        )
        self._output_group = ranks if shares_output else self._group
        self.layer_names = set(cache_layers(config)) - target_layers
        mark_draft_layers(config, self.layer_names)
        if any(isinstance(cache_layers(config)[name], MambaBase) for name in self.layer_names):
            raise UnsupportedError(
                "a drafter with recurrent layers", "Use one with attention only."
            )

        available = getattr(self.model.model, "num_mtp_layers", 1) if self._method == "mtp" else 1
        if 1 < available < speculation.num_speculative_tokens:
            raise UnsupportedError(
                f"{speculation.num_speculative_tokens} drafts from {available} MTP layers",
                f"Set num_speculative_tokens to at most {available}.",
            )
        self.modules = min(available, speculation.num_speculative_tokens)

    def absorb(self, features: Tensor) -> Tensor:
        return self.model.combine_hidden_states(features) if self._method == "eagle3" else features

    def run(self, plan: StepPlan, hidden: Tensor | None, module: int) -> tuple[Tensor, Tensor]:
        inputs = {
            "input_ids": self._upload(plan.token_ids),
            "positions": self._upload(plan.positions),
            **({"hidden_states": hidden} if self.is_head else {}),
            **self._module_choice(module),
        }
        with as_whole_model(self._group):
            out = self.calls.run(self.cache, plan, inputs)
        return out if isinstance(out, tuple) else (out, out)

    def predict(self, hidden: Tensor, module: int) -> list[int]:
        with as_whole_model(self._output_group):
            logits = self.model.compute_logits(hidden, **self._module_choice(module))
        tokens, _ = current_device().ops.choose_tokens(logits.float(), [Draw()] * len(logits))
        return tokens.tolist()

    def _module_choice(self, module: int) -> dict[str, int]:
        return {"spec_step_idx": module} if module else {}


def _restore_module_layer_types(target: ModelConfig, draft: ModelConfig) -> None:
    if gate_is_open("step_mtp_layer_types") and target.hf_config.model_type == "step3p5":
        published = get_hf_file_to_dict("config.json", target.model, target.revision)
        # The modules read the target's config in vLLM 0.31, and their own in 0.32.
        target.hf_config.layer_types = draft.hf_config.layer_types = published["layer_types"]


def _config_for(config: VllmConfig, ranks: int) -> VllmConfig:
    own, speculation = copy.copy(config), config.speculative_config
    own.parallel_config = parallel = copy.copy(config.parallel_config)
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size = ranks, 1
    if speculation.method == "draft_model":
        # A draft model reads its sizes from `model_config`, which normally describes the target.
        model = speculation.draft_model_config
        own.model_config, own.cache_config = model, copy.copy(config.cache_config)
        own.quant_config = VllmConfig.get_quantization_config(model, config.load_config)
        kinds = set(getattr(model.hf_text_config, "layer_types", None) or ())
        # This window applies to every layer. Models with several kinds of layer set their own.
        own.cache_config.sliding_window = model.get_sliding_window() if len(kinds) < 2 else None
    return own


@contextmanager
def _without_layer_partition() -> Iterator[None]:
    """Hides VLLM_PP_LAYER_PARTITION, which older releases wrongly apply to the drafter too."""
    partition = os.environ.pop("VLLM_PP_LAYER_PARTITION", None)
    try:
        yield
    finally:
        if partition is not None:
            os.environ["VLLM_PP_LAYER_PARTITION"] = partition

"""Loads the network that `--speculative-config` names, with vLLM's model classes."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from backend_plugin.core.device import Device
from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.plan import StepPlan
from backend_plugin.host.cache_layers import cache_layers
from backend_plugin.host.cache_planner import mark_draft_layers
from backend_plugin.host.kv_cache import KVCache
from backend_plugin.host.loading import load_model
from backend_plugin.host.patching import patch_is_active


class Drafter:
    """A `DraftNetwork`. It loads before the cache is planned, and is given `cache` afterwards."""

    cache: KVCache

    def __init__(self, config: VllmConfig, target: Any, device: Device) -> None:
        speculation = config.speculative_config
        self._method, self._device = speculation.method, device.torch_device
        self.model_config = speculation.draft_model_config
        self.is_head = self._method != "draft_model"
        self.max_length = self.model_config.max_model_len

        target_layers = set(cache_layers(config))
        if self.is_head:
            _restore_module_layer_types(config.model_config, self.model_config)
            self.model = load_model(config, self.model_config, device)
            _share_embeddings(self.model, target)
        else:
            own_config = _config_for(config, self.model_config)
            with set_current_vllm_config(own_config):
                self.model = load_model(own_config, self.model_config, device, "draft_model")
        self.layer_names = set(cache_layers(config)) - target_layers
        mark_draft_layers(config, self.layer_names)
        if any(hasattr(cache_layers(config)[name], "mamba_type") for name in self.layer_names):
            raise UnsupportedError(
                "a drafter with recurrent layers", "Use one with attention only."
            )

        if self._method == "eagle3":
            _expose_auxiliary_states(target, self.model, self.model_config.hf_config)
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
        inputs = {"hidden_states": hidden} if self.is_head else {}
        with self.cache.forward_context(plan):
            out = self.model(
                input_ids=torch.from_numpy(plan.token_ids).to(self._device),
                positions=torch.from_numpy(plan.positions).to(self._device),
                **inputs,
                **self._module_choice(module),
            )
        return out if isinstance(out, tuple) else (out, out)

    def predict(self, hidden: Tensor, module: int) -> list[int]:
        logits = self.model.compute_logits(hidden, **self._module_choice(module))
        return logits.float().max(1).indices.tolist()

    def _module_choice(self, module: int) -> dict[str, int]:
        return {"spec_step_idx": module} if module else {}


def _restore_module_layer_types(target: ModelConfig, draft: ModelConfig) -> None:
    if patch_is_active("step_mtp_layer_types") and target.hf_config.model_type == "step3p5":
        published = get_hf_file_to_dict("config.json", target.model, target.revision)
        # The modules read the target's config in vLLM 0.31, and their own in 0.32.
        target.hf_config.layer_types = draft.hf_config.layer_types = published["layer_types"]


def _config_for(config: VllmConfig, model_config: ModelConfig) -> VllmConfig:
    """A whole model reads its shape from the config, where it must not find the target's."""
    own = copy.copy(config)
    own.model_config, own.cache_config = model_config, copy.copy(config.cache_config)
    kinds = set(getattr(model_config.hf_text_config, "layer_types", None) or ())
    # This window applies to every layer. Models with several kinds of layer set their own.
    own.cache_config.sliding_window = model_config.get_sliding_window() if len(kinds) < 2 else None
    return own


def _share_embeddings(head: Any, target: Any) -> None:
    """A head uses the target's embedding and output layer, unless its checkpoint has its own."""
    language = target.get_language_model() if hasattr(target, "get_language_model") else target
    if not getattr(head, "has_own_embed_tokens", False):
        head.model.embed_tokens = language.model.embed_tokens
    several_modules = getattr(head.model, "num_mtp_layers", 1) > 1
    if not getattr(head, "has_own_lm_head", several_modules and not hasattr(head, "lm_head")):
        output = language.lm_head if hasattr(language, "lm_head") else target.lm_head
        head.lm_head = output
        for module in head.model.modules():
            if isinstance(getattr(module, "shared_head", None), nn.Module):
                module.shared_head.head = output


def _expose_auxiliary_states(target: Any, head: Any, head_config: Any) -> None:
    """Have the target return the hidden states of the layers that the head was trained on."""
    if not head.model.use_aux_hidden_state:
        return
    if not supports_eagle3(target):
        raise UnsupportedError(
            f"eagle3 for {type(target).__name__}, which does not expose its hidden states",
            "Use draft_model or ngram.",
        )
    nested = getattr(head_config, "eagle_config", None) or {}
    layers = (
        getattr(head_config, "eagle_aux_hidden_state_layer_ids", None)
        or nested.get("eagle_aux_hidden_state_layer_ids")
        or nested.get("layer_ids")
        or target.get_eagle3_default_aux_hidden_state_layers()
    )
    target.set_aux_hidden_state_layers(tuple(layers))

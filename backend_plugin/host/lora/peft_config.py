"""Checks every field of an adapter's adapter_config.json, and works out each module's scale.

vLLM's own reader drops the fields that it does not know, and which those are differs by release.
"""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from backend_plugin.host.lora.version import AdapterError

Value = TypeVar("Value")
Rank = Annotated[int, msgspec.Meta(ge=1)]

# These only steer training, or choose modules, which the saved tensors show anyway.
_HARMLESS = frozenset({
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "lora_dropout", "lora_ga_config", "megatron_config", "megatron_core", "peft_version",
    "qalora_group_size", "revision", "runtime_config", "target_modules", "task_type",
    # These matter only with an `init_lora_weights` that is refused.
    "astra_config", "corda_config", "loftq_config",
})  # fmt: skip
_FEATURES = {
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "biases of its own",
    "modules_to_save": "whole copies of modules",
    "target_parameters": "factors for bare parameters, such as experts",
    "trainable_token_indices": "trained rows of the embedding",
    "use_dora": "DoRA",
}
# With any other initialisation, such as PiSSA, peft also changes the base model's weights.
_PLAIN_INITIALISATIONS = ("eva", "gaussian", "lora_ga", "mica", "orthogonal")
_MERGE = "Merge it into the model with peft instead."


class PeftConfig(msgspec.Struct):
    r: Rank
    lora_alpha: float
    peft_type: str = "LORA"
    bias: str = "none"
    init_lora_weights: bool | str | None = True
    use_rslora: bool | None = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_pattern or {}, module, self.r)

    def scale_of(self, module: str) -> float:
        alpha = _first_match(self.alpha_pattern or {}, module, self.lora_alpha)
        rank = self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def parse_peft_config(text: bytes) -> PeftConfig:
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        if (kind := fields.get("peft_type", "LORA")) != "LORA":
            raise AdapterError(f"its peft_type is {kind}, and only LORA is supported. {_MERGE}")
        config = msgspec.convert(fields, PeftConfig)
    except msgspec.MsgspecError as error:
        raise AdapterError(f"its adapter_config.json is not valid: {error}.") from None
    for name in sorted(fields.keys() - _HARMLESS - set(PeftConfig.__struct_fields__)):
        if fields[name]:
            feature = f"{_FEATURES[name]} ({name})" if name in _FEATURES else f"the setting {name}"
            raise AdapterError(f"it has {feature}, which is not supported. {_MERGE}")
    if config.bias != "none":
        raise AdapterError(f"it trains the model's biases (bias is {config.bias!r}). {_MERGE}")
    start = config.init_lora_weights
    if isinstance(start, str) and start.lower() not in _PLAIN_INITIALISATIONS:
        raise AdapterError(
            f"its init_lora_weights is {start!r}, which also changes the base model. Convert it "
            "with peft's path_initial_model_for_weight_conversion."
        )
    return config


def _first_match(patterns: Mapping[str, Value], module: str, default: Value) -> Value:
    """As in peft, a pattern must match the last few components of the module's name."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        except re.error as error:
            raise AdapterError(f"its pattern {pattern!r} is not valid: {error}.") from None
    return default

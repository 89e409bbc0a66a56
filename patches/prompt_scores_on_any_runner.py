"""Lets `prompt_logprob_token_ids` through, which older releases allow only on their V2 runner."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from backend_plugin.compat.versions import VLLM
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.input_processor import InputProcessor


class _AsIfV2:
    """The config, for one check. The scheduler's messages depend on the real one's answer."""

    use_v2_model_runner = True

    def __init__(self, config: "VllmConfig") -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _allow_scores(validate: Callable[..., object]) -> Callable[..., object]:
    def validate_as_if_v2(
        self: "InputProcessor", params: object, supported_tasks: object
    ) -> object:
        if getattr(params, "prompt_logprob_token_ids", None) is not None:
            # Other threads use the input processor meanwhile, so a copy of it gets the change.
            self = copy.copy(self)
            self.vllm_config = _AsIfV2(self.vllm_config)
        return validate(self, params, supported_tasks)

    return validate_as_if_v2


PATCH = Patch(
    name="prompt_scores_on_any_runner",
    reason=(
        "Without Triton, vLLM assumes that its V1 model runner is in use, and refuses "
        "prompt_logprob_token_ids because that runner lacks it. Ours has it."
    ),
    remove_when="vLLM 0.33 is no longer supported. Later releases have no V1 runner.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.33.0/vllm/v1/engine/input_processor.py",
    gate=VLLM.before("0.34"),
    replacements=(
        Replacement(
            "vllm.v1.engine.input_processor:InputProcessor._validate_params",
            ("self", "params", "supported_tasks"),
            _allow_scores,
        ),
    ),
)

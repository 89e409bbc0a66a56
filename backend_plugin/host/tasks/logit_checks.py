"""Decides what happens when logits hold NaN, or leave a request no token to choose."""

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.worker.utils import raise_if_nan_logits

from backend_plugin.core.errors import PluginError, ServerFault
from backend_plugin.core.log import warn_once
from backend_plugin.runner.step import StepResult

_NO_TOKEN = (
    "No token can come next: allowed_token_ids, or a logits processor, leaves none that "
    "structured_outputs, or the model, allows here. Allow more tokens."
)


class LogitChecks:
    def __init__(self, config: VllmConfig) -> None:
        self._raises = envs.VLLM_RAISE_ON_LOGIT_NANS
        self.counts_nans: bool = envs.VLLM_COMPUTE_NANS_IN_LOGITS or self._raises
        # Random weights may overflow, and nobody reads their answers.
        self._has_real_weights = config.load_config.load_format != "dummy"
        self._advice = (
            "It may overflow float16: try --dtype bfloat16."
            if config.model_config.dtype == torch.float16
            else "Its weights may be damaged: download or convert the checkpoint again."
        )

    def require_sound(self, trial: StepResult) -> None:
        """Raises if the token of a warm-up or a readiness probe shows that the model is broken."""
        if self._has_real_weights and (trial.corrupted or trial.cornered):
            raise PluginError(f"The model's logits are NaN or infinite. {self._advice}")

    def failures_in(self, result: StepResult) -> dict[str, str]:
        """The reason why each request must end, by its id."""
        if self._raises:
            raise_if_nan_logits(result.nans)
        failures = dict.fromkeys(result.cornered, _NO_TOKEN)
        # With NaNs counted, vLLM's documented way is to go on, and to report them as a metric.
        if result.corrupted and self._has_real_weights and not self.counts_nans:
            reason = f"The model's logits are NaN or infinite. {self._advice}"
            warn_once(f"A request has failed. {reason}")
            failures |= dict.fromkeys(result.corrupted, ServerFault(reason))
        return failures | result.failures

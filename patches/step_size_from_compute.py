"""Gives vLLM our defaults for the size of a step, where the host's CPUs run the model."""

from collections.abc import Callable
from typing import Any

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

_TARGET = "vllm.engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args"


def _with_our_defaults(fill_in: Callable[..., None]) -> Callable[..., None]:
    def fill_in_ours(
        self: Any, usage_context: Any, model_config: Any, parallel_config: Any
    ) -> None:
        from vllm.usage.usage_lib import UsageContext

        from backend_plugin.host.current import current_device
        from backend_plugin.host.sizing.step_size import default_step

        device = current_device()
        if not device.capabilities.shares_host_memory:
            return fill_in(self, usage_context, model_config, parallel_config)
        is_offline = usage_context == UsageContext.LLM_CLASS
        tokens, requests = default_step(self, model_config, parallel_config, device, is_offline)
        # vLLM goes on to fit these to the other flags, as it would its own.
        self.get_batch_defaults = lambda _: ({usage_context: tokens}, {usage_context: requests})
        try:
            return fill_in(self, usage_context, model_config, parallel_config)
        finally:
            del self.get_batch_defaults

    return fill_in_ours


PATCH = Patch(
    name="step_size_from_compute",
    reason=(
        "vLLM sizes a step by the device's memory, so a host with much RAM gets the steps of the "
        "largest GPUs, and each long prompt freezes every stream. It can go when a platform may "
        "supply these defaults."
    ),
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/engine/arg_utils.py",
    gate=symbol_exists("vllm.engine.arg_utils:EngineArgs.get_batch_defaults"),
    replacements=(
        Replacement(
            _TARGET,
            ("self", "usage_context", "model_config", "parallel_config"),
            _with_our_defaults,
        ),
    ),
)
